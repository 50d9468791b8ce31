use super::*;
use crate::{
    consumer::{Order, Start},
    remoting::bodies::{ExpressionType, MessageModel},
};

const HEAD: &str =
    "[rocketmq]\nname_servers = [\"a:1\"]\n[consumers.orders]\nplugin = \"p.wasm\"\ntopics = { t = \"*\" }\n";

fn parse(text: &str) -> anyhow::Result<Config> {
    let variable = |name: &str| match name {
        "SECRET" => Some("hunter2".into()),
        "NAMESRV_ADDR" => Some("x:1;y:2".into()),
        _ => None,
    };
    Config::parse(text, Path::new("etc/f.toml"), &variable)
}

fn orders(more: &str) -> ConsumerConfig {
    parse(&format!("{HEAD}{more}")).unwrap().consumers.remove("orders").unwrap()
}

#[test]
fn the_defaults_are_the_documented_ones() {
    let ConsumerConfig { spec, limits, handler, allocator } = orders("");
    assert_eq!(
        (spec.group.as_str(), spec.start, spec.mode, spec.order),
        ("orders", None, MessageModel::Clustering, Order::None)
    );
    assert_eq!((limits.max_attempts, limits.concurrency, limits.batch), (Some(17), 64, 1024));
    assert_eq!((limits.drain.as_secs(), handler.setup.timeout.as_secs(), handler.setup.memory), (35, 30, 64 << 20));
    assert_eq!(
        (handler.source, allocator),
        (Source::File("etc/p.wasm".into()), AllocatorConfig::BuiltIn(Strategy::Average))
    );
    assert_eq!(orders("order = \"queue\"").limits.max_attempts, None);
}

#[test]
fn a_file_as_people_save_and_type_it_means_the_same() {
    let plain = "start = \"first\"\norder = \"key\"\nallocator = \"consistent-hash\"\nlimits = { timeout = \"5s\", memory = \"8MiB\" }\n";
    let typed = "start = \" First\"\norder = \"KEY\"\nallocator = \"Consistent_Hash\"\nlimits = { timeout = \"5 S\", memory = \"8 mib\" }\n";
    let saved = format!("\u{feff}{HEAD}{typed}").replace('\n', " \r\n");
    assert_eq!(parse(&saved).unwrap(), parse(&format!("{HEAD}{plain}")).unwrap());
}

#[test]
fn filters_times_settings_and_variables_are_read() {
    let text = "[consumers.c]\nplugin = \"builtin:print\"\ntopics = { a = \"x || y\", b = { sql = \"n > 1\" } }\n\
                start = 2027-01-01T01:00:00+01:00\nlabels = { weight = 2 }\n\
                settings = { token = \"<${SECRET}>$${X}\", when = 2027-01-01, list = [1, 2.5] }";
    let Config { access, consumers, .. } = parse(text).unwrap();
    let ConsumerConfig { spec, handler, .. } = &consumers["c"];
    assert_eq!(access.name_servers, ["x:1", "y:2"]);
    assert_eq!(
        (spec.subscriptions[0].tags_set.len(), spec.subscriptions[1].expression_type),
        (2, ExpressionType::Sql92)
    );
    assert_eq!(spec.start, Some(Start::Time { unix_millis: 1_798_761_600_000 }));
    assert_eq!(spec.labels, [("weight".into(), "2".into())]);
    assert_eq!(handler.setup.settings, r#"{"list":[1,2.5],"token":"<hunter2>${X}","when":"2027-01-01"}"#);
}

#[test]
fn a_mistake_names_its_line_and_the_fix_and_never_a_secret() {
    let cases = [
        ("max_atempts = 3", "unknown key `max_atempts`, expected one of"),
        ("start = \"begin\"", "\"begin\" is not a start; write \"first\""),
        ("mode = \"${SECRET}\"", "\"${SECRET}\" is not a mode"),
        ("mode = \"${UNSET}\"", "the environment variable UNSET is not set"),
        ("limits.timeout = 30", "30 is not a duration; write it with a unit"),
        ("limits.memory = \"64\"", "\"64\" is not a size"),
        ("limits.concurrency = 0", "0 is not a count"),
        ("limits.body = \"2GiB\"", "a body has to fit a plugin's memory; give at most"),
        ("allocator = \"even\"", "\"even\" is not an allocator"),
        ("allocator = \"config\"", "this allocator needs `allocator_settings.queues"),
        ("group = \"a b\"", "\"a b\" is not a valid name"),
        ("labels.zone = \"a#b\"", "\"a#b\" cannot be in a label"),
        ("order_property = \"id\"", "`order_property` needs `order = \"key\"`"),
        ("allow.sql = \"postgres://u:hunter2@h\"", "give each a name"),
        ("allow.sql.a = \"oracle://u:hunter2@h\"", "in `allow.sql.a`, the URL must begin with postgres://"),
        ("allow.sql.a = \"mysql://u:hunter2@h:port\"", "in `allow.sql.a`, the URL is wrong"),
        ("allow.sql.a = \"sqlite::memory:\"", "in `allow.sql.a`, name a file"),
        (
            "allow.redis.a = { url = \"redis://:hunter2@h\", perfix = \"x\" }",
            "in `allow.redis.a`, the key `perfix` is unknown",
        ),
        ("allow.http = [\"https://u:hunter2@h\"]", "in entry 1 of `allow.http`, write only a scheme"),
        (
            "allow.http = [{ origin = \"http://h\", headers.A = \"hunter2\\nB\" }]",
            "in entry 1 of `allow.http`, the header \"A\"",
        ),
        ("exactly_once.sql = \"postgres://u:hunter2@h\"", "this must be the name of a database"),
        ("start\u{a0}= \"first\"", "invalid unquoted key, expected letters, numbers, `-`, `_`; this line holds U+00A0"),
        ("start = first", "invalid boolean, expected `false`; if it is text, put it in quotes"),
    ];
    for (line, expected) in cases {
        let error = parse(&format!("{HEAD}{line}")).unwrap_err().to_string();
        assert!(
            error.starts_with(&format!("etc/f.toml:6: {expected}")) && !error.contains("hunter2"),
            "{line}: {error}"
        );
    }
}

#[test]
fn a_filter_that_would_silently_match_nothing_is_refused() {
    for filter in ["||", "a | b", "a || *", "sql:(price > 3)", "a,b"] {
        let error = parse(&HEAD.replace('*', filter)).unwrap_err().to_string();
        assert!(error.starts_with("etc/f.toml:5: ") && error.contains("is not a filter"), "{error}");
    }
}

#[test]
fn the_default_drain_outlasts_the_timeout() {
    assert_eq!(orders("limits.timeout = \"2m\"").limits.drain.as_secs(), 125);
    assert_eq!(orders("limits = { timeout = \"2m\", drain = \"3s\" }").limits.drain.as_secs(), 3);
}

#[test]
fn a_list_of_tags_is_taken_literally() {
    let config = parse(&HEAD.replace("\"*\"", r#"{ tags = ["a,b", "v=2"] }"#)).unwrap();
    assert_eq!(Vec::from_iter(&config.consumers["orders"].spec.subscriptions[0].tags_set), ["a,b", "v=2"]);
    for invalid in ["[]", r#"["*"]"#, r#"["a || b"]"#, "[1]"] {
        assert!(parse(&HEAD.replace("\"*\"", &format!("{{ tags = {invalid} }}"))).is_err(), "{invalid}");
    }
}

#[test]
fn a_group_has_at_most_120_characters_with_its_namespace() {
    let is_valid = |namespace: &str, length: usize| {
        let head = HEAD.replace("[rocketmq]", &format!("[rocketmq]\n{namespace}"));
        parse(&format!("{head}group = \"{}\"", "g".repeat(length))).is_ok()
    };
    assert_eq!([120, 121].map(|length| is_valid("", length)), [true, false]);
    assert_eq!([117, 118].map(|length| is_valid("namespace = \"ns\"", length)), [true, false]);
}

#[test]
fn auto_rollback_and_the_circuit_breaker_are_on_unless_turned_off() {
    let get_switches = |consumer: ConsumerConfig| (consumer.handler.is_guarded, consumer.limits.circuit_breaker);
    assert_eq!(get_switches(orders("")), (true, true));
    assert_eq!(get_switches(orders("auto_rollback = false")), (false, true));
    assert_eq!(get_switches(orders("circuit_breaker = false")), (true, false));
}

#[test]
fn deep_nesting_is_refused() {
    assert!(parse(&format!("{HEAD}settings.x = {}", "[".repeat(100_000))).is_err());
}

#[test]
fn a_mistake_in_the_access_to_the_cluster_names_its_fix_and_never_a_secret() {
    let cases = [
        ("secret_key = \"hunter2\"", "give both `access_key` and `secret_key`"),
        ("secret_key = 20270101", "this must be text in quotes"),
        ("namespace = \"a b\"", "\"a b\" is not a valid name"),
        ("tls = \"yes\"", "\"yes\" is not a switch"),
        ("tls.cert = \"a.pem\"", "in `tls`, unknown field `cert`"),
        ("tls.ca = \"none.pem\"", "cannot read the certificate file etc/none.pem"),
        ("tls.key = \"a.pem\"", "a client certificate needs both"),
        ("tls = { certificate = \"a\", key = \"-----BEGIN hunter2\" }", "name a PEM file"),
    ];
    for (line, expected) in cases {
        let error = parse(&HEAD.replace("[rocketmq]", &format!("[rocketmq]\n{line}"))).unwrap_err().to_string();
        assert!(error.starts_with(&format!("etc/f.toml:2: {expected}")), "{line}: {error}");
        assert!(!error.contains("hunter2") && !error.contains("20270101"), "{error}");
    }
}

#[test]
fn a_namespace_goes_before_groups_and_topics_but_for_the_systems_own() {
    let text = HEAD.replace("[rocketmq]", "[rocketmq]\nnamespace = \"ns\"");
    let text = text.replace("{ t =", "{ \"%DLQ%g\" = \"*\", RMQ_SYS_TRACE_TOPIC = \"*\", \"ns%u\" = \"*\", t =");
    let spec = parse(&text).unwrap().consumers.remove("orders").unwrap().spec;
    let topics: Vec<_> = spec.subscriptions.iter().map(|wanted| wanted.topic.as_str()).collect();
    assert_eq!(
        (spec.group.as_str(), &topics[..]),
        ("ns%orders", &["%DLQ%ns%g", "RMQ_SYS_TRACE_TOPIC", "ns%u", "ns%t"][..])
    );
    assert_eq!(
        Vec::from_iter(topics.iter().map(|topic| spec.access.namespace.strip(topic))),
        ["%DLQ%g", "RMQ_SYS_TRACE_TOPIC", "u", "t"]
    );
}
