//! The code generated from the WIT.

mod handler_plugin {
    wasmtime::component::bindgen!({
        path: "wit",
        world: "handler-plugin",
        imports: { "fairing:plugin/sql": async | trappable, "fairing:plugin/redis": async | trappable, "fairing:plugin/http": async | trappable, default: trappable },
        exports: { default: async },
    });
}

mod allocator_plugin {
    wasmtime::component::bindgen!({
        path: "wit",
        world: "allocator-plugin",
        exports: { default: async },
        with: { "fairing:plugin/log": super::log },
    });
}

pub use allocator_plugin::{AllocatorPluginPre as AllocatorPre, exports::fairing::plugin::allocator};
pub use handler_plugin::{
    HandlerPluginPre as HandlerPre,
    exports::fairing::plugin::handler,
    fairing::plugin::{failures, http, log, metrics, publish, redis, sql, verdicts},
};

pub const PACKAGE: &str = "fairing:plugin/";
pub const VERSION: &str = "0.1.0";
