//! The code generated from the WIT. Public only because the export macros expand in the plugin's crate.

pub mod handler_plugin {
    wit_bindgen::generate!({
        path: "wit",
        world: "handler-plugin",
        pub_export_macro: true,
        default_bindings_module: "$crate::bindings::handler_plugin",
        additional_derives: [PartialEq],
    });
}

pub mod allocator_plugin {
    wit_bindgen::generate!({
        path: "wit",
        world: "allocator-plugin",
        pub_export_macro: true,
        default_bindings_module: "$crate::bindings::allocator_plugin",
        with: { "fairing:plugin/log@0.1.0": crate::bindings::log },
    });
}

pub use allocator_plugin::exports::fairing::plugin::allocator;
pub use handler_plugin::exports::fairing::plugin::handler;
pub use handler_plugin::fairing::plugin::{failures, http, log, metrics, publish, redis, sql, verdicts};
