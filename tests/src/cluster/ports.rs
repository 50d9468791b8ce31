//! Ports that stay ours while the servers on them start, stop and restart.

use std::net::UdpSocket;

use tokio::net::TcpSocket;

/// Below the range from which Linux picks ports for outgoing connections and for port 0.
const RANGE: std::ops::Range<u16> = 20_000..32_000;
const BLOCK: u16 = 32;

pub struct Ports {
    first: u16,
    /// Only one socket on the machine can have this UDP port, which claims the block until its holder ends.
    _claim: UdpSocket,
}

impl Ports {
    pub fn reserve() -> Self {
        let claim = |first: u16| {
            let _claim = UdpSocket::bind(("127.0.0.1", first)).ok()?;
            (first..first + BLOCK).all(|port| try_port(port).is_some()).then_some(Ports { first, _claim })
        };
        // In random order, so that a client of a cluster that has just ended does not find the next one.
        let mut blocks: Vec<u16> = RANGE.step_by(BLOCK.into()).collect();
        fastrand::shuffle(&mut blocks);
        blocks.into_iter().find_map(claim).expect("a free block of ports")
    }

    pub fn name_server(&self) -> u16 {
        self.first
    }

    /// An Apache broker also takes the ports two below and one above its own.
    pub fn apache_broker(&self, index: usize) -> u16 {
        let step = 4 * (index as u16 + 1);
        assert!(step + 1 < BLOCK, "a block of ports has no room for broker {index}");
        self.first + step
    }
}

/// Binds without listening. A child that another thread is starting holds a copy of every socket for a moment, and a
/// copy that listened would keep the server from its port.
fn try_port(port: u16) -> Option<TcpSocket> {
    let socket = TcpSocket::new_v4().ok()?;
    socket.set_reuseaddr(true).ok()?;
    socket.bind(([127, 0, 0, 1], port).into()).ok().map(|()| socket)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn trying_a_port_finds_a_server_and_does_not_stand_in_its_way() {
        let ports = Ports::reserve();
        let _lingering = try_port(ports.first).unwrap();
        let _server = TcpListener::bind(("127.0.0.1", ports.first)).unwrap();
        assert!(try_port(ports.first).is_none());
    }
}
