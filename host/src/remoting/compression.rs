//! The codecs that producers use on large bodies.

use std::{
    cell::RefCell,
    io::{self, Read},
};

use libdeflater::{DecompressionError, Decompressor};
use zstd::zstd_safe::DCtx;

const COMPRESSED: i32 = 0x1;
/// The bits of a message's `sys_flag` that say whether and how it is compressed.
pub const FLAGS: i32 = COMPRESSED | 0x700;
/// A zstd frame names the window that its reader must allocate. Java's highest level asks for this much.
const MAX_ZSTD_WINDOW_LOG: u32 = 27;
/// A context keeps the largest window that it has needed, so one past this size is not used again.
const KEPT_ZSTD_BYTES: usize = 4 << 20;

// Making one takes a tenth as long as a small body does.
thread_local! {
    static ZLIB: RefCell<Decompressor> = RefCell::default();
    static ZSTD: RefCell<DCtx<'static>> = RefCell::default();
}

#[derive(Debug, thiserror::Error)]
pub enum InflateError {
    #[error("its body inflates to more than {0} bytes")]
    TooLarge(usize),
    #[error("its compressed body is damaged ({0})")]
    Damaged(#[from] io::Error),
    #[error("its body uses the unknown compression codec {0}")]
    UnknownCodec(i32),
}

pub fn is_compressed(sys_flag: i32) -> bool {
    sys_flag & COMPRESSED != 0
}

/// Enough for most bodies that are `packed` into so many bytes.
pub fn likely_size(packed: usize) -> usize {
    (packed * 8).max(8192)
}

/// Inflates a body with the codec that its `sys_flag` names, giving up past `limit` bytes.
pub fn inflate(sys_flag: i32, body: &[u8], limit: usize) -> Result<Vec<u8>, InflateError> {
    match (sys_flag >> 8) & 0x7 {
        0 | 3 => ZLIB.with_borrow_mut(|decoder| inflate_zlib(decoder, body, limit)),
        1 => inflate_lz4(body, limit),
        2 => ZSTD.with_borrow_mut(|context| inflate_zstd(context, body, limit)),
        other => Err(InflateError::UnknownCodec(other)),
    }
}

fn inflate_lz4(body: &[u8], limit: usize) -> Result<Vec<u8>, InflateError> {
    let mut decoder = lz4::Decoder::new(body)?;
    let out = read_within(&mut decoder, body, limit)?;
    match decoder.finish() {
        ([], Ok(())) => Ok(out),
        _ => Err(io::Error::other("it is not exactly one LZ4 frame").into()),
    }
}

fn inflate_zstd(context: &mut DCtx<'static>, body: &[u8], limit: usize) -> Result<Vec<u8>, InflateError> {
    let mut decoder = zstd::Decoder::with_context(body, context);
    decoder.window_log_max(MAX_ZSTD_WINDOW_LOG)?;
    let outcome = read_within(decoder, body, limit);
    if outcome.is_err() || context.sizeof() > KEPT_ZSTD_BYTES {
        *context = DCtx::create();
    }
    outcome
}

fn read_within(mut reader: impl Read, body: &[u8], limit: usize) -> Result<Vec<u8>, InflateError> {
    let mut out = Vec::new();
    while out.len() <= limit {
        // Left to grow by itself, the buffer would reach twice the limit.
        let room = out.len().max(likely_size(body.len())).min((limit - out.len()).saturating_add(1));
        out.reserve_exact(room);
        if reader.by_ref().take(room as u64).read_to_end(&mut out)? < room {
            return Ok(out);
        }
    }
    Err(InflateError::TooLarge(limit))
}

/// Whole, which is much faster than as a stream. The size is not stored, so a guess that is too small starts again.
fn inflate_zlib(decoder: &mut Decompressor, body: &[u8], limit: usize) -> Result<Vec<u8>, InflateError> {
    let mut room = likely_size(body.len());
    loop {
        let mut out = vec![0; room.min(limit)];
        match decoder.zlib_decompress(body, &mut out) {
            Ok(length) => {
                out.truncate(length);
                return Ok(out);
            }
            Err(DecompressionError::InsufficientSpace) if room < limit => room = room.saturating_mul(4),
            Err(DecompressionError::InsufficientSpace) => return Err(InflateError::TooLarge(limit)),
            Err(DecompressionError::BadData) => return Err(io::Error::other("it is not a whole zlib stream").into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use proptest::prelude::*;

    use super::*;
    use crate::{remoting::frame::tests::damage, testing::seeded};

    fn compressed(body: &[u8]) -> [(i32, Vec<u8>); 4] {
        let mut zlib = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
        zlib.write_all(body).unwrap();
        let zlib = zlib.finish().unwrap();
        let mut lz4 = lz4_flex::frame::FrameEncoder::new(Vec::new());
        lz4.write_all(body).unwrap();
        let zstd = zstd::encode_all(body, 1).unwrap();
        [(0x001, zlib.clone()), (0x301, zlib), (0x101, lz4.finish().unwrap()), (0x201, zstd)]
    }

    #[test]
    fn each_codec_inflates_up_to_the_limit_and_notices_truncation() {
        let body: Vec<u8> = (0..50_000u32).map(|n| (n % 251) as u8).collect();
        for (flag, packed) in compressed(&body) {
            assert_eq!(inflate(flag, &packed, body.len()).unwrap(), body);
            assert!(matches!(inflate(flag, &packed, body.len() - 1), Err(InflateError::TooLarge(_))));
            let cut = inflate(flag, &packed[..packed.len() / 2], body.len());
            assert!(matches!(cut, Err(InflateError::Damaged(_))), "{flag:#x}");
        }
        assert!(matches!(inflate(0x501, b"", 10), Err(InflateError::UnknownCodec(5))));
    }

    #[test]
    fn an_lz4_body_is_exactly_one_whole_frame() {
        let [_, _, (flag, packed), _] = compressed(b"body");
        let without_end_mark = &packed[..packed.len() - 4];
        for body in [b"", &packed[..4], without_end_mark, &packed.repeat(2)] {
            assert!(matches!(inflate(flag, body, 100), Err(InflateError::Damaged(_))), "{body:?}");
        }
    }

    #[test]
    fn the_buffer_does_not_outgrow_the_limit() {
        for (flag, packed) in compressed(&[0; 70_000]) {
            assert!(inflate(flag, &packed, 70_000).unwrap().capacity() <= 70_001, "{flag:#x}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_body_round_trips_and_no_part_of_it_passes(body: Vec<u8>, cut: prop::sample::Index) {
            for (flag, packed) in compressed(&body) {
                prop_assert_eq!(&inflate(flag, &packed, body.len()).unwrap(), &body);
                let part = inflate(flag, &packed[..cut.index(packed.len())], 1 << 20);
                prop_assert!(matches!(part, Err(InflateError::Damaged(_))), "{flag:#x} gave {part:?}");
            }
        }

        #[test]
        fn a_damaged_body_stays_within_the_limit(body: Vec<u8>, damage in damage(), limit in 0..200_usize) {
            for (flag, packed) in compressed(&body) {
                if let Ok(out) = inflate(flag, &damage.to(&packed), limit) {
                    prop_assert!(out.len() <= limit && out.capacity() <= limit + 1);
                }
            }
        }
    }
}
