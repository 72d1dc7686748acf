//! The memory that large calls share. A call claims memory before it allocates it, and is refused
//! if there is none; only an answer's items are claimed once made, one request's at a time. Its
//! first bytes are free, so large calls cannot crowd out small ones.

use std::sync::Arc;

use axum::body::Body;
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::http::Extensions;
use parking_lot::Mutex;
use recogem_api::v1::Item;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    Error, blocking,
    limits::{MAX_ANSWERS, MAX_BODIES, MAX_PARSED, SMALL_ANSWER, SMALL_BODY, SMALL_PARSED},
};

/// What a value in a list takes once it is parsed: a `String`, and the least that malloc gives.
pub(crate) const VALUE: usize = 56;
/// Likewise an entry of a map, with its part of a node.
pub(crate) const NAME: usize = 512;

/// Likewise an item of an answer, beside its ID: as an [`Item`], and once more as it is sent.
const ITEM: usize = 128;

/// Bodies past this many bytes are parsed one at a time.
const HUGE_BODY: usize = 1 << 20;

/// A permit for each byte.
pub(crate) struct Memory {
    bodies: Arc<Semaphore>,
    parsed: Arc<Semaphore>,
    answers: Arc<Semaphore>,
}

impl Memory {
    pub fn new() -> Self {
        let pool = |bytes| Arc::new(Semaphore::new(bytes));
        Self { bodies: pool(MAX_BODIES), parsed: pool(MAX_PARSED), answers: pool(MAX_ANSWERS) }
    }

    pub fn share(&self) -> Share {
        let claim = |pool: &Arc<Semaphore>| Claim { pool: pool.clone(), bytes: 0, permits: None };
        let claims = Claims {
            body: claim(&self.bodies),
            parsed: claim(&self.parsed),
            answer: claim(&self.answers),
        };
        Share(Arc::new(Mutex::new(claims)))
    }
}

/// One call's memory, until the last clone is dropped. Work on another thread outlives a call that
/// is given up, so it takes a clone along.
#[derive(Clone)]
pub struct Share(Arc<Mutex<Claims>>);

struct Claims {
    body: Claim,
    parsed: Claim,
    answer: Claim,
}

struct Claim {
    pool: Arc<Semaphore>,
    bytes: usize,
    permits: Option<OwnedSemaphorePermit>,
}

impl Share {
    pub(crate) fn of(request: &Extensions) -> Self {
        request.get::<Self>().expect("`front` gives each request its share").clone()
    }

    /// Claims `bytes` more for the body as it was sent.
    pub(crate) fn claim_body(&self, bytes: usize) -> Result<(), Error> {
        self.0.lock().body.grow(bytes, SMALL_BODY)
    }

    /// Claims `bytes` more for what is made of the body.
    pub(crate) fn claim(&self, bytes: usize) -> Result<(), Error> {
        self.0.lock().parsed.grow_up_to(bytes, SMALL_PARSED, MAX_PARSED, "once parsed, the call")
    }

    /// Claims `bytes` more for the answer.
    pub(crate) fn claim_answer(&self, bytes: usize) -> Result<(), Error> {
        self.0.lock().answer.grow_up_to(bytes, SMALL_ANSWER, MAX_ANSWERS, "the call's answer")
    }

    /// Moves the answer's claim into its bytes. Those outlive the body, in the connection's
    /// buffers, for as long as the client takes to read them.
    pub(crate) fn hand_over(&self, answer: Body) -> Body {
        let Some(permits) = self.0.lock().answer.permits.take().map(Arc::new) else {
            return answer;
        };
        let hold = move |bytes| Bytes::from_owner(Unread { bytes, _permits: permits.clone() });
        Body::new(answer.map_frame(move |frame| frame.map_data(&hold)))
    }

    /// Runs `parse`, and for a large body off the async threads.
    pub(crate) async fn parse<T: Send + 'static>(
        &self,
        parse: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let (body, share) = (self.0.lock().body.bytes, self.clone());
        let parse = move || parse(&share);
        if body > HUGE_BODY {
            blocking::run_alone(parse).await
        } else if body > SMALL_BODY {
            blocking::run(parse).await
        } else {
            parse()
        }
    }
}

struct Unread {
    bytes: Bytes,
    _permits: Arc<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Unread {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Claim {
    /// Past `most`, which is the whole pool, no retry could succeed.
    fn grow_up_to(
        &mut self,
        more: usize,
        free: usize,
        most: usize,
        what: &str,
    ) -> Result<(), Error> {
        if self.bytes + more > most {
            return Err(Error::TooLarge(format!(
                "{what} would be past the limit of {most} bytes; split it"
            )));
        }
        self.grow(more, free)
    }

    fn grow(&mut self, more: usize, free: usize) -> Result<(), Error> {
        let owed = (self.bytes + more).saturating_sub(self.bytes.max(free));
        if owed > 0 {
            let permits = self.pool.clone().try_acquire_many_owned(owed as u32);
            let permits =
                permits.map_err(|_| Error::Overloaded("it holds too many large calls"))?;
            match &mut self.permits {
                Some(held) => held.merge(permits),
                None => self.permits = Some(permits),
            }
        }
        self.bytes += more;
        Ok(())
    }
}

/// About what `items` take until they are sent.
pub(crate) fn of_items(items: &[Item]) -> usize {
    items.iter().map(|item| ITEM + 2 * item.id().len()).sum()
}

/// About what `json` takes once it is parsed, going by the punctuation outside its strings.
pub(crate) fn of_json(json: &[u8]) -> usize {
    let (mut bytes, mut total, mut in_string) = (json.iter(), json.len(), false);
    while let Some(byte) = bytes.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => _ = bytes.next(),
            (b'[' | b',', false) => total += VALUE,
            (b':', false) => total += NAME,
            _ => {}
        }
    }
    total
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn punctuation_in_a_string_is_only_text() {
        let json = br#"{"a:[\\": [1, "\",:"]}"#;
        assert_eq!(of_json(json), json.len() + NAME + 2 * VALUE);
    }

    #[tokio::test]
    async fn a_call_that_is_given_up_keeps_its_memory_until_its_parsing_ends() {
        let (memory, (finish, finished)) = (Memory::new(), std::sync::mpsc::channel());
        let share = memory.share();
        share.claim_body(SMALL_BODY + 1).and(share.claim(MAX_PARSED)).unwrap();
        assert!(futures::FutureExt::now_or_never(share.parse(move |_| finished.recv())).is_none());
        drop(share);

        assert!(matches!(memory.share().claim(MAX_PARSED), Err(Error::Overloaded(_))));
        finish.send(()).unwrap();
        let freed = memory.parsed.acquire_many(MAX_PARSED as u32);
        assert!(tokio::time::timeout(std::time::Duration::from_secs(60), freed).await.is_ok());
    }
}
