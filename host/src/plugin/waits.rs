//! Puts the timeout on WASI's two ways to wait. Epochs do not wake a waiting guest, and a timer around the whole call
//! could not say where it was.

use wasmtime::{
    StoreContextMut,
    component::{Linker, Resource},
};
use wasmtime_wasi::p2::{
    DynPollable,
    bindings::io::poll::{Host, HostPollable},
};

use super::guest::Guest;

type Pollable = Resource<DynPollable>;

/// Must be the version that `wasmtime-wasi` registers.
const INTERFACE: &str = "wasi:io/poll@0.2.12";

pub fn add_to_linker(linker: &mut Linker<Guest>) -> wasmtime::Result<()> {
    let mut poll = linker.allow_shadowing(true).instance(INTERFACE)?;
    poll.func_wrap_async("poll", |mut store: StoreContextMut<Guest>, (pollables,): (Vec<Pollable>,)| {
        Box::new(async move {
            let Guest { table, stopwatch, .. } = store.data_mut();
            Ok((stopwatch.wait_for(Host::poll(table, pollables)).await??,))
        })
    })?;
    poll.func_wrap_async("[method]pollable.block", |mut store: StoreContextMut<Guest>, (pollable,): (Pollable,)| {
        Box::new(async move {
            let Guest { table, stopwatch, .. } = store.data_mut();
            stopwatch.wait_for(HostPollable::block(table, pollable)).await?
        })
    })?;
    linker.allow_shadowing(false);
    Ok(())
}
