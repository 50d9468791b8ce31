//! The client id, which is all that members see of each other: `HOST@fairing#NONCE#SLOT#key=value,key=value`.

use std::fmt;

const MARK: &str = "@fairing#";
const LONGEST_LABEL: usize = 63;

#[derive(Debug, Clone, PartialEq)]
pub struct ClientId {
    pub host: String,
    /// Keeps ids apart where containers share an address, a host name and a process id.
    pub nonce: u64,
    /// Names this member's locks, in a way that survivors can work out.
    pub slot: u8,
    pub labels: Vec<(String, String)>,
}

impl ClientId {
    /// `None` for a member that is not a Fairing host.
    pub fn parse(id: &str) -> Option<Self> {
        let (host, rest) = id.split_once(MARK)?;
        let mut parts = rest.split('#');
        let nonce = u64::from_str_radix(parts.next()?, 16).ok()?;
        let slot = parts.next()?.parse().ok()?;
        let labels = parts.next().unwrap_or_default().split(',').filter_map(|label| label.split_once('='));
        let labels = labels.map(|(key, value)| (key.into(), value.into())).collect();
        Some(ClientId { host: host.into(), nonce, slot, labels })
    }
}

impl fmt::Display for ClientId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{MARK}{:016x}#{}", self.host.replace(|c| !is_plain(c), "-"), self.nonce, self.slot)?;
        let mut labels = self.labels.iter().enumerate();
        labels.try_for_each(|(index, (key, value))| write!(f, "{}{key}={value}", if index == 0 { '#' } else { ',' }))
    }
}

pub fn slot_name(slot: u8) -> String {
    format!("fairing-slot-{slot}")
}

/// The slots that none of these members has.
pub fn free_slots(members: &[String]) -> Vec<u8> {
    let taken: Vec<u8> = members.iter().filter_map(|id| Some(ClientId::parse(id)?.slot)).collect();
    (0..=u8::MAX).filter(|slot| !taken.contains(slot)).collect()
}

/// Says why a label's name or value cannot travel in a client id, if so.
pub fn check_label(text: &str) -> Result<(), String> {
    if text.is_empty() || text.len() > LONGEST_LABEL || !text.chars().all(is_plain) {
        return Err(format!("{text:?} cannot be in a label: use 1 to {LONGEST_LABEL} of a-z, A-Z, 0-9, _, - and ."));
    }
    Ok(())
}

fn is_plain(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-.".contains(c)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_carries_its_slot_and_labels_and_a_java_id_is_told_apart() {
        let labels = vec![("weight".into(), "2".into()), ("zone".into(), "eu-1".into())];
        let id = ClientId { host: "pod-1".into(), nonce: 0xAB, slot: 7, labels };
        assert_eq!(id.to_string(), "pod-1@fairing#00000000000000ab#7#weight=2,zone=eu-1");
        assert_eq!(ClientId::parse(&id.to_string()), Some(id.clone()));
        assert_eq!(ClientId::parse("10.0.0.1@4711#1234"), None);
        assert!(!free_slots(&[id.to_string()]).contains(&7));
    }
}
