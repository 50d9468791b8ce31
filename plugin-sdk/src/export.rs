//! The export macros, and the code behind them that joins a plugin's type to the WIT.

use std::cell::{RefCell, RefMut};
use std::io::{StdoutLock, Write};

use crate::bindings::{allocator, verdicts};
use crate::record::Record;
use crate::{Allocator, BatchHandler, Error, Group, Handler, Member, Message, Queue, Result, Settings};

/// Makes a [`Handler`] the plugin. Use one export macro, once, in a crate.
#[macro_export]
macro_rules! export_handler {
    ($plugin:ty) => {
        $crate::__export_handler!($plugin, Handler, OneByOne, handle_each);
    };
}

/// Makes a [`BatchHandler`] the plugin. Use one export macro, once, in a crate.
#[macro_export]
macro_rules! export_batch_handler {
    ($plugin:ty) => {
        $crate::__export_handler!($plugin, BatchHandler, WholeBatch, handle_batch);
    };
}

/// Makes an [`Allocator`] the plugin. Use one export macro, once, in a crate.
#[macro_export]
macro_rules! export_allocator {
    ($plugin:ty) => {
        $crate::__export!($plugin, allocator_plugin, allocator, {
            fn init(settings: String) -> ::core::result::Result<(), String> {
                __INSTANCE.with(|instance| instance.init(settings, <$plugin as $crate::Allocator>::new))
            }

            fn allocate(
                group: String,
                queues: Vec<$crate::bindings::allocator::Queue>,
                members: Vec<$crate::bindings::allocator::Member>,
            ) -> ::core::result::Result<Vec<Vec<u32>>, String> {
                __INSTANCE.with(|instance| instance.allocate(group, queues, members))
            }
        });
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __export_handler {
    ($plugin:ty, $kind:ident, $style:ident, $handle:ident) => {
        $crate::__export!($plugin, handler_plugin, handler, {
            fn init(settings: String) -> ::core::result::Result<$crate::bindings::handler::Style, String> {
                __INSTANCE.with(|instance| instance.init(settings, <$plugin as $crate::$kind>::new))?;
                ::core::result::Result::Ok($crate::bindings::handler::Style::$style)
            }

            fn handle(buffer: Vec<u8>, table: Vec<u8>) {
                __INSTANCE.with(|instance| instance.$handle(&buffer, &table))
            }
        });
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __export {
    ($plugin:ty, $world:ident, $interface:ident, { $($function:item)* }) => {
        const _: () = {
            ::std::thread_local! {
                static __INSTANCE: $crate::export::Instance<$plugin> = const { $crate::export::Instance::empty() };
            }

            struct __Component;

            impl $crate::bindings::$interface::Guest for __Component {
                $($function)*
            }

            // A native linker refuses the exported names. There, naming `init` keeps the plugin from being dead code.
            #[cfg(target_family = "wasm")]
            $crate::bindings::$world::export!(__Component with_types_in $crate::bindings::$world);
            let _ = <__Component as $crate::bindings::$interface::Guest>::init;
        };
    };
}

/// The plugin's value between calls.
pub struct Instance<T>(RefCell<Option<T>>);

impl<T> Instance<T> {
    pub const fn empty() -> Self {
        Instance(RefCell::new(None))
    }

    pub fn init(&self, settings: String, new: impl FnOnce(&Settings) -> Result<T>) -> Result<(), String> {
        crate::diagnostics::install();
        let plugin = new(&Settings::from_json(settings)).map_err(|error| error.reason().to_owned())?;
        *self.0.borrow_mut() = Some(plugin);
        Ok(())
    }

    fn plugin(&self) -> RefMut<'_, T> {
        RefMut::map(self.0.borrow_mut(), |plugin| plugin.as_mut().expect("the host calls `init` first"))
    }
}

impl<T: Handler> Instance<T> {
    pub fn handle_each(&self, buffer: &[u8], table: &[u8]) {
        let messages = Record::all(table).map(|record| Message::new(buffer, record));
        let mut stdout = std::io::stdout().lock();
        crate::handler::run(&mut *self.plugin(), messages, |index, result| report(&mut stdout, index, result));
    }
}

impl<T: BatchHandler> Instance<T> {
    pub fn handle_batch(&self, buffer: &[u8], table: &[u8]) {
        let messages: Vec<_> = Record::all(table).map(|record| Message::new(buffer, record)).collect();
        let mut stdout = std::io::stdout().lock();
        crate::batch::run(&mut *self.plugin(), &messages, |index, result| report(&mut stdout, index, result));
    }
}

impl<T: Allocator> Instance<T> {
    pub fn allocate(
        &self,
        name: String,
        queues: Vec<allocator::Queue>,
        members: Vec<allocator::Member>,
    ) -> Result<Vec<Vec<u32>>, String> {
        let queues = queues.into_iter().map(|allocator::Queue { topic, broker, id }| Queue { topic, broker, id });
        let members = members.into_iter().map(|allocator::Member { id, labels }| Member { id, labels });
        let group = Group { name, queues: queues.collect(), members: members.collect() };
        let assignment = self.plugin().allocate(&group).map_err(|error| error.reason().to_owned())?;
        Ok(assignment.into_iter().map(|share| share.into_iter().map(|index| index as u32).collect()).collect())
    }
}

/// The caller holds the lock for the whole call, which is cheaper than taking it here. It is reentrant.
#[inline]
fn report(stdout: &mut StdoutLock, index: usize, result: &Result<()>) -> bool {
    // An unfinished line is still in the standard library's buffer, and must reach the host before the verdict.
    match (result, stdout.flush()) {
        (Ok(()), Ok(())) => verdicts::done(index as u32),
        (Ok(()), Err(_)) => report_failure(index, &Error::retry("cannot write to standard output")),
        (Err(error), _) => report_failure(index, error),
    }
}

#[cold]
fn report_failure(index: usize, error: &Error) -> bool {
    if error.is_rejection() {
        return verdicts::reject(index as u32, error.reason());
    }
    let delay_millis = error.delay().map(|delay| u64::try_from(delay.as_millis()).unwrap_or(u64::MAX));
    verdicts::retry(index as u32, error.reason(), delay_millis)
}
