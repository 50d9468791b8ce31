//! Adds a round trip on the way to the broker, without limiting the bandwidth.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use fairing_tests::Cluster;

const ROUND_TRIP: Duration = Duration::from_millis(2);
const CHUNK: usize = 256 << 10;

/// Runs `measure` with the broker near and then far, giving it the link's name and the address in the routes.
pub fn on_each_link(cluster: &Cluster, mut measure: impl FnMut(&str, &str)) {
    let near: SocketAddr = cluster.broker_addresses()[0].parse().unwrap();
    measure("loopback", &near.to_string());
    let far = start(near);
    cluster.advertise(far);
    measure("2 ms", &far.to_string());
    cluster.advertise(near);
}

/// A broker advertises the port on which it listens, so the relay takes that port of another loopback address.
fn start(broker: SocketAddr) -> SocketAddr {
    let bind = |last| TcpListener::bind((Ipv4Addr::new(127, 0, 0, last), broker.port())).ok();
    let listener = (2..u8::MAX).find_map(bind).expect("a free loopback address");
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(broker).unwrap();
            carry(client.try_clone().unwrap(), server.try_clone().unwrap(), ROUND_TRIP / 2);
            carry(server, client, ROUND_TRIP / 2);
        }
    });
    address
}

fn carry(mut from: TcpStream, mut to: TcpStream, delay: Duration) {
    to.set_nodelay(true).unwrap();
    let (sender, delayed) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; CHUNK];
        while let Ok(length @ 1..) = from.read(&mut buffer)
            && sender.send((Instant::now() + delay, buffer[..length].to_vec())).is_ok()
        {}
    });
    thread::spawn(move || {
        while let Ok((due, bytes)) = delayed.recv() {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            if to.write_all(&bytes).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}
