//! Reads and stores one queue's offset, on the broker or, when broadcasting, in the state directory.

use std::sync::Arc;

use crate::{
    consumer::{LocalState, broker::Session, context::FROM_BEGINNING, pipeline::Anchor, queue::Place},
    remoting::{self, Commit, Queue, QueueInspector, StoredOffset, reserved_ids},
};

pub struct LoadedOffset {
    pub offset: i64,
    pub is_stored: bool,
    pub anchor: Option<Anchor>,
}

fn get_local_state(place: &Place) -> Option<&dyn LocalState> {
    if place.context.spec.is_broadcast() { place.context.local.as_deref() } else { None }
}

/// `own_offset` is that of a consumer that has read the queue before a break in holding its lock.
pub async fn load_offset(place: &Place, own_offset: Option<i64>) -> Result<LoadedOffset, String> {
    let Place { context, queue, .. } = place;
    let session = place.session()?;
    let is_on_replica = !session.is_master && !context.spec.is_broadcast();
    // A replica gets offsets late, so it knows nothing that the consumer does not.
    if let Some(offset) = own_offset
        && is_on_replica
    {
        return Ok(LoadedOffset { offset, is_stored: true, anchor: None });
    }
    let checkpoint_queue = reserved_ids::get_checkpoint(queue);
    let (stored, checkpoint) =
        tokio::try_join!(read_value(place, &session, queue), read_value(place, &session, &checkpoint_queue))
            .map_err(|error| error.to_string())?;
    if let Some(offset) = stored {
        let anchor = checkpoint.and_then(|checkpoint| Anchor::decode_checkpoint(checkpoint, offset));
        return Ok(LoadedOffset { offset, is_stored: true, anchor });
    }
    if let Some(offset) = own_offset {
        return Ok(LoadedOffset { offset, is_stored: false, anchor: None });
    }
    if is_on_replica && !place.is_retry_queue() {
        let topics = session.control.topics_with_offsets(&context.spec.group).await;
        if !topics.is_ok_and(|topics| topics.contains(&*queue.topic)) {
            return Err(format!("{} has no master, and its replica has no offset of the group yet", queue.broker));
        }
    }
    let offset = match checkpoint {
        // The group has read this queue, so its offset is 0, which a 4.x broker does not tell from none.
        Some(_) => session.control.bounds(&context.spec.group, queue).await.map(|(first, _)| first),
        None => find_initial_offset(place, &session).await,
    };
    let offset = offset.map_err(|error| error.to_string())?;
    Ok(LoadedOffset { offset, is_stored: false, anchor: None })
}

/// For a queue with no offset: the first message that was stored since the group started on its topic.
async fn find_initial_offset(place: &Place, session: &Session) -> remoting::Result<i64> {
    let Place { context, queue, .. } = place;
    let group = &context.spec.group;
    let start_time = context.identity.start_times.get(&*queue.topic).copied().unwrap_or(FROM_BEGINNING);
    // If this broker got initial offsets, the queue was added later, and no clocks need comparing.
    let start_record = Queue { id: reserved_ids::START_TIME, ..queue.clone() };
    if start_time == FROM_BEGINNING || read_value(place, session, &start_record).await?.is_some() {
        return Ok(session.control.bounds(group, queue).await?.0);
    }
    let mut inspector = QueueInspector::for_consumer(&session.pulls, group, queue);
    let offset = inspector.find_offset_by_time(start_time).await?;
    Ok(inspector.reset_offset.unwrap_or(offset))
}

async fn read_value(place: &Place, session: &Session, queue: &Queue) -> remoting::Result<Option<i64>> {
    if let Some(local) = get_local_state(place) {
        return Ok(local.offset(queue));
    }
    match session.control.stored_offset(&place.context.spec.group, queue).await? {
        StoredOffset::At(value) => Ok(Some(value)),
        StoredOffset::None | StoredOffset::ZeroOrNone => Ok(None),
    }
}

pub async fn store_offset(place: Arc<Place>, offset: i64, anchor: Option<Anchor>) -> Result<Commit, String> {
    let Place { context, queue, .. } = &*place;
    let checkpoint = anchor.and_then(|anchor| anchor.encode_checkpoint(offset));
    let checkpoint_queue = reserved_ids::get_checkpoint(queue);
    if let Some(local) = get_local_state(&place) {
        local.save_offsets(vec![(queue.clone(), offset), (checkpoint_queue, checkpoint.unwrap_or(0))]).await?;
        return Ok(Commit::Stored);
    }
    let control = place.session()?.control;
    if let Some(checkpoint) = checkpoint {
        control.commit_without_waiting(&context.spec.group, &checkpoint_queue, checkpoint);
    }
    control.commit(&context.spec.group, queue, offset).await.map_err(|error| error.to_string())
}
