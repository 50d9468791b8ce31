//! Compares what we want with what a group's live members do. A heartbeat would overwrite theirs.

use std::collections::BTreeSet;

use crate::{
    consumer::{ClientId, Spec, allocation::stable_hash},
    logging::one_line,
    remoting::{
        bodies::{ExpressionType, LiveGroup, MessageModel, Subscription},
        names::retry_topic,
    },
};

/// These bits of a host's nonce stand for what it reads, for a newcomer who may see nothing but the members' ids.
const FINGERPRINT: u64 = (1 << 24) - 1;

pub fn mark_nonce(random: u64, spec: &Spec) -> u64 {
    let filters: BTreeSet<_> = spec.subscriptions.iter().map(|wanted| (&wanted.topic, filter(Some(wanted)))).collect();
    let text: String =
        filters.iter().flat_map(|(topic, filter)| [topic, "\n", filter, "\n"]).chain([mode(spec.mode)]).collect();
    random & !FINGERPRINT | stable_hash(text.as_bytes()) & FINGERPRINT
}

/// Empty if they agree.
pub fn differences(spec: &Spec, live: &LiveGroup) -> Vec<String> {
    if live.subscription_table.is_empty() {
        return live
            .connection_set
            .iter()
            .find_map(|member| difference_by_id(spec, &member.client_id))
            .into_iter()
            .collect();
    }
    let mut differences = Vec::new();
    if live.message_model != spec.mode {
        differences.push(format!("they are {} and this host is {}", mode(live.message_model), mode(spec.mode)));
    }
    let retry = retry_topic(&spec.group);
    let ours = spec.subscriptions.iter().map(|subscription| &subscription.topic);
    for topic in ours.chain(live.subscription_table.keys()).filter(|topic| **topic != retry).collect::<BTreeSet<_>>() {
        let ours = filter(spec.subscriptions.iter().find(|subscription| subscription.topic == *topic));
        let theirs = filter(live.subscription_table.get(topic));
        if ours != theirs {
            differences.push(one_line(&format!("of the topic {topic} they read {theirs} and this host {ours}"), 1000));
        }
    }
    differences
}

fn difference_by_id(spec: &Spec, id: &str) -> Option<String> {
    let how = match ClientId::parse(id) {
        Some(ClientId { nonce, .. }) if mark_nonce(nonce, spec) == nonce => return None,
        Some(_) => "has other topics, other filters or another mode",
        None => "may read something else, which only a user with Get on the group can see",
    };
    Some(format!("{} {how}", one_line(id, 200)))
}

fn mode(mode: MessageModel) -> &'static str {
    match mode {
        MessageModel::Clustering => "clustering",
        MessageModel::Broadcasting => "broadcasting",
    }
}

/// The same text for filters that mean the same, whatever their spacing and the order of their tags.
fn filter(subscription: Option<&Subscription>) -> String {
    let Some(Subscription { topic, sub_string, expression_type, .. }) = subscription else { return "nothing".into() };
    let tags = Vec::from_iter(Subscription::tags(topic, sub_string).tags_set);
    match expression_type {
        ExpressionType::Sql92 => format!("SQL \"{}\"", sub_string.trim()),
        ExpressionType::Tag if tags.is_empty() => "everything".into(),
        ExpressionType::Tag => format!("the tags \"{}\"", tags.join(" || ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spacing_and_the_order_of_tags_make_no_difference() {
        let text = |expression| filter(Some(&Subscription::tags("t", expression)));
        assert_eq!(text("b||a "), text("a || b"));
        assert_eq!(text(""), text("*"));
        assert_ne!(text("a"), text("A"));
    }
}
