//! Checks and decompresses the bodies of a batch, within the memory budget.

use super::{BATCH_BYTES, Message};
use crate::{
    budget::Charge,
    remoting::compression::{self, InflateError},
};

/// A batch ends with the message that takes its decompressed bodies past this.
const MAX_INFLATED_BATCH_BYTES: usize = 1 << 20;
/// A body up to this size is decompressed first and charged afterwards. For a larger one, `limits.body` is reserved first.
const SMALL_BODY_BYTES: usize = 1 << 20;

/// Returns how many messages at the start of `messages` are ready for a call, which is at least one, or why the first
/// can never be. Their memory is added to `charge`, for which only the first message waits.
pub async fn prepare_bodies(messages: &mut [Message], charge: &mut Charge, body_limit: usize) -> Result<usize, String> {
    let mut inflated_bytes = 0;
    for (index, message) in messages.iter_mut().enumerate() {
        if inflated_bytes >= MAX_INFLATED_BATCH_BYTES {
            return Ok(index);
        }
        match prepare_small_body(message, charge, body_limit) {
            Ok(Some(bytes)) => inflated_bytes += bytes,
            // It comes first in the next batch, which keeps the order.
            Ok(None) | Err(_) if index > 0 => return Ok(index),
            Ok(None) => {
                Box::pin(prepare_large_body(message, charge, body_limit)).await?;
                return Ok(1);
            }
            Err(reason) => return Err(reason),
        }
    }
    Ok(messages.len())
}

/// Returns the bytes that decompressing took, or `None` if the body is large or the budget has no room.
#[inline]
fn prepare_small_body(message: &mut Message, charge: &mut Charge, body_limit: usize) -> Result<Option<usize>, String> {
    let stored = &message.stored;
    stored.check()?;
    if !compression::is_compressed(stored.sys_flag()) {
        return Ok((stored.size() <= BATCH_BYTES).then_some(0));
    }
    if compression::likely_size(stored.size()) > SMALL_BODY_BYTES {
        return Ok(None);
    }
    let body = match compression::inflate(stored.sys_flag(), stored.body(), body_limit.min(SMALL_BODY_BYTES)) {
        Ok(body) => body,
        Err(InflateError::TooLarge(limit)) if limit < body_limit => return Ok(None),
        Err(error) => return Err(describe_inflate_error(&error)),
    };
    let bytes = body.capacity();
    if !charge.try_grow(bytes) {
        return Ok(None);
    }
    message.inflated = Some(Box::new(body));
    Ok(Some(bytes))
}

/// Also charges for the copy of the body that is made to pass it to the plugin.
async fn prepare_large_body(message: &mut Message, charge: &mut Charge, body_limit: usize) -> Result<(), String> {
    let stored = &message.stored;
    if !compression::is_compressed(stored.sys_flag()) {
        charge.grow(stored.size()).await;
        return Ok(());
    }
    let bytes_before = charge.bytes();
    charge.grow(body_limit).await;
    let result = compression::inflate(stored.sys_flag(), stored.body(), body_limit);
    let mut body = result.map_err(|error| describe_inflate_error(&error))?;
    body.shrink_to_fit();
    charge.resize(bytes_before + 2 * body.len()).await;
    message.inflated = Some(Box::new(body));
    Ok(())
}

fn describe_inflate_error(error: &InflateError) -> String {
    match error {
        InflateError::TooLarge(_) => format!("{error}, which is `limits.body`"),
        _ => error.to_string(),
    }
}
