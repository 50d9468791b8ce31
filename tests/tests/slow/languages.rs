//! These install their build tools, and compile large plugins several times.

use fairing_tests::{Workshop, tutorial};
use serde_json::json;

#[test]
fn the_tutorial_works_in_python() {
    tutorial::follow("Python");
}

#[test]
fn the_tutorial_works_in_javascript() {
    tutorial::follow("JavaScript");
}

#[test]
fn a_batch_handler_fails_only_the_bad_messages_in_either_language() {
    for language in ["python", "js"] {
        let workshop = Workshop::built(language, "batch");
        let lines = [("a", "good", "done"), ("a", "bad", "reject"), ("b", "good", "done"), ("b", "worse", "retry")];
        let line = |(topic, body, expect)| json!({"topic": topic, "body": body, "expect": expect}).to_string();
        workshop.write("messages.jsonl", lines.map(line).join("\n"));
        assert!(workshop.run("fairing test").output().contains("one of 2"));
    }
}
