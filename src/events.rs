//! Hands each event to every reader. A slow reader never holds up the work: it misses agents' output.

use std::sync::{Arc, Mutex, PoisonError};

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::core::{
    event::{Event, EventKind},
    issue::Number,
};

/// The bytes of agents' output that may wait for one reader.
const BACKLOG: usize = 8 << 20;
const EVENT_SIZE: usize = 200;

type Item = (Arc<Event>, Option<OwnedSemaphorePermit>);

#[derive(Clone, Default)]
pub struct Events(Arc<Mutex<Vec<Reader>>>);

struct Reader {
    items: mpsc::UnboundedSender<Item>,
    room: Arc<Semaphore>,
    is_expendable: bool,
}

pub struct Feed(mpsc::UnboundedReceiver<Item>);

impl Events {
    pub fn subscribe(&self) -> Feed {
        self.add(false)
    }

    /// For a client, which may stall for good: its feed ends if it falls too far behind.
    pub fn subscribe_remotely(&self) -> Feed {
        self.add(true)
    }

    fn add(&self, is_expendable: bool) -> Feed {
        let (items, feed) = mpsc::unbounded_channel();
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(Reader {
            items,
            room: Arc::new(Semaphore::new(BACKLOG)),
            is_expendable,
        });
        Feed(feed)
    }

    pub fn emit(&self, issue: impl Into<Option<Number>>, kind: EventKind) {
        let event = Arc::new(Event { at: jiff::Timestamp::now(), issue: issue.into(), kind });
        self.0.lock().unwrap_or_else(PoisonError::into_inner).retain(|reader| {
            let place = match &event.kind {
                EventKind::Agent { text, .. } => {
                    match reader.room.clone().try_acquire_many_owned((text.len() + EVENT_SIZE) as u32) {
                        Ok(place) => Some(place),
                        Err(_) => return true,
                    }
                }
                _ if reader.is_expendable => match reader.room.clone().try_acquire_many_owned(EVENT_SIZE as u32) {
                    Ok(place) => Some(place),
                    Err(_) => return false,
                },
                _ => None,
            };
            reader.items.send((event.clone(), place)).is_ok()
        });
    }

    pub fn notice(&self, text: impl Into<String>) {
        self.emit(None, EventKind::Notice { text: text.into() });
    }

    pub fn warn(&self, issue: impl Into<Option<Number>>, text: impl Into<String>) {
        self.emit(issue, EventKind::Warning { text: text.into() });
    }

    /// Ends every feed, after what it already holds.
    pub fn close(&self) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clear();
    }
}

impl Feed {
    pub async fn next(&mut self) -> Option<Arc<Event>> {
        Some(self.0.recv().await?.0)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Blocks, so it is for a thread of its own.
impl Iterator for Feed {
    type Item = Arc<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.blocking_recv()?.0)
    }
}
