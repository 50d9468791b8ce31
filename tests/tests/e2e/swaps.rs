//! Replacing a handler by changing its file.

use std::{fs, io::Write, os::unix::fs::symlink};

use fairing_tests::{Audit, Cluster, Consumer, Host, Load, Message, paths, plugin, scenarios, unique, versions};

on_suite_broker!(
    a_new_file_goes_live_however_it_arrives,
    a_kubernetes_mount_flips_the_plugin_and_the_configuration_together,
    swaps_under_load_disturb_nothing,
    a_bad_file_is_refused_in_plain_words_and_the_old_version_keeps_serving,
    a_restart_uses_the_compiled_code_and_rebuilds_a_damaged_entry,
);

fn a_new_file_goes_live_however_it_arrives(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(2), unique("group"));
    let host = Host::start_with_plugin(
        cluster.name_server(),
        Consumer::reading(&group, "probe", &topic),
        &versions::probe("first"),
    );
    let (load, file) = (Load::start(cluster, &topic, 100), host.dir().join("plugin.wasm"));
    host.wait_for_label("first");

    fs::write(&file, versions::probe("in-place")).unwrap();
    host.wait_for_label("in-place");

    let (slow, mut copy) = (versions::probe("slow"), fs::File::create(&file).unwrap());
    copy.write_all(&slow[..slow.len() / 2]).unwrap();
    host.wait_for_log("cut short or damaged");
    copy.write_all(&slow[slow.len() / 2..]).unwrap();
    host.wait_for_label("slow");

    fs::write(host.dir().join("next"), versions::probe("renamed")).unwrap();
    fs::rename(host.dir().join("next"), &file).unwrap();
    host.wait_for_label("renamed");

    fs::remove_file(&file).unwrap();
    host.wait_for_log("cannot be read");
    fs::write(&file, versions::probe("recreated")).unwrap();
    host.wait_for_label("recreated");

    let sent = load.stop();
    Audit::of(&sent, &Audit::wait_for_all(&sent, &[&host])).assert_exactly_once();
}

fn a_kubernetes_mount_flips_the_plugin_and_the_configuration_together(cluster: &Cluster) {
    let (topic, dir) = (cluster.topic(1), paths::scratch());
    let consumer = Consumer::reading(&unique("group"), "probe", &topic).set("plugin", "plugin.wasm");
    let mount = |name: &str, plugin_name: &str, consumer: Consumer| {
        fs::create_dir(dir.path().join(name)).unwrap();
        fs::copy(plugin(plugin_name), dir.path().join(name).join("plugin.wasm")).unwrap();
        fs::write(dir.path().join(name).join("fairing.toml"), Host::config(cluster.name_server(), consumer)).unwrap();
        symlink(name, dir.path().join("..data_tmp")).unwrap();
        fs::rename(dir.path().join("..data_tmp"), dir.path().join("..data")).unwrap();
    };
    mount("..1", "print", consumer.clone().set("settings.label", "v1"));
    for name in ["plugin.wasm", "fairing.toml"] {
        symlink(format!("..data/{name}"), dir.path().join(name)).unwrap();
    }
    let (host, _load) = (Host::spawn_command(dir.path(), &["run"]), Load::start(cluster, &topic, 100));
    host.wait_for_label("v1");

    // The old plugin would refuse the new settings.
    mount("..2", "probe", consumer.set("settings.label", "v2").set("settings.sleep_ms", 1));
    fs::remove_dir_all(dir.path().join("..1")).unwrap();
    host.wait_for_label("v2");
    assert!(host.json().iter().all(|line| (line["label"] == "v1") == line["properties"].is_object()));
}

fn swaps_under_load_disturb_nothing(cluster: &Cluster) {
    for order in ["none", "queue", "key"] {
        scenarios::swaps(cluster, order, 2);
    }
}

fn a_bad_file_is_refused_in_plain_words_and_the_old_version_keeps_serving(cluster: &Cluster) {
    let (topic, group, good) = (cluster.topic(1), unique("group"), versions::probe("good"));
    let consumer = Consumer::reading(&group, "probe", &topic).set("limits.timeout", "1s");
    let host = Host::start_with_plugin(cluster.name_server(), consumer, &good);
    host.wait_for_queues(1);
    let mut random = fastrand::Rng::with_seed(1);
    let cases = [
        (good[..good.len() / 2].to_vec(), "cut short or damaged"),
        (std::iter::repeat_with(|| random.u8(..)).take(10_000).collect(), "not WebAssembly"),
        (b"\0asm\x01\0\0\0".to_vec(), "a core module and not a component"),
        (fs::read(plugin("weighted")).unwrap(), "exports `allocator`, and `handler` is needed here"),
        (versions::edited("probe", "@0.1.0", "@0.9.0"), "built for version 0.9.0 of Fairing's WIT"),
        (
            versions::edited("probe", "wasi:cli/exit", "acme:cli/exit"),
            "does not offer (component imports instance `acme:cli/exit",
        ),
        (versions::probe("bad init-fail"), "refused to start: the probe was told to fail at init"),
        (versions::probe("bad init-spin"), "while starting, it ran past its timeout"),
    ];
    for (bytes, reason) in cases {
        fs::write(host.dir().join("plugin.wasm"), &bytes).unwrap();
        assert!(host.wait_for_log(reason).contains("The running version stays"));
        let deploy = host.control(&["deploy", &group, "plugin.wasm"]);
        assert!(!deploy.wait_for_exit().success() && deploy.log().contains(reason), "{}", deploy.log());
        let deliveries = Audit::wait_for_all(&cluster.send(&topic, Message::numbered(1)), &[&host]);
        assert_eq!(deliveries.last().unwrap().label.as_deref(), Some("good"));
    }
}

fn a_restart_uses_the_compiled_code_and_rebuilds_a_damaged_entry(cluster: &Cluster) {
    let config = Host::config(cluster.name_server(), Consumer::reading(&unique("group"), "probe", &cluster.topic(1)));
    let mut host = Host::start_with_variables(paths::scratch(), &config, &[("FAIRING_LOG", "debug")]);
    let is_cached_at_restart = |host: &mut Host| {
        host.terminate();
        host.restart();
        host.wait_for_queues(1);
        host.log().contains("was compiled before")
    };
    host.wait_for_queues(1);
    assert!(is_cached_at_restart(&mut host));

    let entry = fs::read_dir(host.state_file("compiled")).unwrap().next().unwrap().unwrap().path();
    let mut bytes = fs::read(&entry).unwrap();
    bytes[20_000] ^= 1;
    fs::write(entry, bytes).unwrap();
    assert_eq!([(); 2].map(|()| is_cached_at_restart(&mut host)), [false, true]);
}
