#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| fairing_fuzz::checks::messages(input));
