//! Turns the use of too much memory into a crash, which the fuzzer records with its input.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    io::{Write, stderr},
    process::abort,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

/// The largest batch twice, inflated and as items, and a codec's buffers. Only the RSS limit covers the codecs' C code.
const MOST_BYTES: usize = 160 << 20;

#[global_allocator]
static ALLOCATOR: Limited = Limited { held: AtomicUsize::new(0) };

struct Limited {
    held: AtomicUsize,
}

impl Limited {
    fn charge(&self, size: usize) {
        // Returning null would not do, since `read_to_end` reports that as an ordinary error.
        if self.held.fetch_add(size, Relaxed) + size > MOST_BYTES {
            let _ = stderr().write_all(b"the memory limit was exceeded\n");
            abort();
        }
    }
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Limited {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.charge(layout.size());
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.held.fetch_sub(layout.size(), Relaxed);
        unsafe { System.dealloc(pointer, layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        self.held.fetch_sub(layout.size(), Relaxed);
        self.charge(size);
        unsafe { System.realloc(pointer, layout, size) }
    }
}
