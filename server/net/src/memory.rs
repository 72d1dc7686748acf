//! The memory that large calls share, in three pools: bodies as they were sent, bodies once parsed,
//! and answers.
//!
//! A call reserves memory before it allocates it, and is refused if there is none. Only an answer's
//! items are reserved after they are made, one request's at a time. A call's first bytes need no
//! reservation, so large calls cannot crowd out small ones.

use std::{
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use axum::body::Body;
use hyper::http::Extensions;
use parking_lot::Mutex;
use recogem_runtime::{
    Error,
    blocking::{self, OneThread},
    memory::AnswerMemory,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    limits::{
        HUGE_ANSWER, MAX_ANSWERS, MAX_BODIES, MAX_PARSED, SMALL_ANSWER, SMALL_BODY, SMALL_PARSED,
        STALLED,
    },
    unread::UnreadAnswers,
};

/// Bodies past this many bytes are parsed one at a time.
const HUGE_BODY: usize = 1 << 20;
/// How often an answer that waits for memory tries again.
const RETRY: Duration = Duration::from_millis(50);
const EXHAUSTED: Error = Error::Overloaded("it holds too many large calls");

/// The pools, each with a permit for every byte.
pub(crate) struct Memory {
    bodies: Arc<Semaphore>,
    parsed: Arc<Semaphore>,
    answers: Arc<Semaphore>,
    unread: Arc<UnreadAnswers>,
}

impl Memory {
    pub fn new() -> Self {
        let pool = |bytes| Arc::new(Semaphore::new(bytes));
        Self {
            bodies: pool(MAX_BODIES),
            parsed: pool(MAX_PARSED),
            answers: pool(MAX_ANSWERS),
            unread: Arc::default(),
        }
    }

    /// An empty reservation, for a new call.
    pub fn reservation(&self) -> Reservation {
        let usage = |pool: &Arc<Semaphore>| {
            Mutex::new(Usage { pool: pool.clone(), bytes: 0, permits: None })
        };
        Reservation(Arc::new(Usages {
            body: usage(&self.bodies),
            parsed: usage(&self.parsed),
            answer: usage(&self.answers),
            unread: self.unread.clone(),
        }))
    }
}

/// One call's memory, until the last clone is dropped. Work on another thread outlives a call that
/// is cancelled, so it takes a clone along.
#[derive(Clone)]
pub(crate) struct Reservation(Arc<Usages>);

struct Usages {
    body: Mutex<Usage>,
    parsed: Mutex<Usage>,
    answer: Mutex<Usage>,
    unread: Arc<UnreadAnswers>,
}

/// What a call uses of one pool.
struct Usage {
    pool: Arc<Semaphore>,
    bytes: usize,
    permits: Option<OwnedSemaphorePermit>,
}

impl Reservation {
    pub fn of(request: &Extensions) -> Self {
        request.get::<Self>().expect("the middleware gives each call a reservation").clone()
    }

    /// Reserves `bytes` more for the body as it was sent.
    pub fn reserve_body(&self, bytes: usize) -> Result<(), Error> {
        self.0.body.lock().grow(bytes, SMALL_BODY).then_some(()).ok_or(EXHAUSTED)
    }

    /// Reserves `bytes` more for what is made of the body.
    pub fn reserve_parsed(&self, bytes: usize) -> Result<(), Error> {
        let mut parsed = self.0.parsed.lock();
        parsed.check_fits(bytes, MAX_PARSED, "once parsed, the call")?;
        parsed.grow(bytes, SMALL_PARSED).then_some(()).ok_or(EXHAUSTED)
    }

    /// Keeps a large answer's memory reserved until its client has read `body`.
    pub fn hold_until_read(&self, body: Body) -> Body {
        match self.0.answer.lock().permits.take() {
            Some(permits) => self.0.unread.track(body, permits),
            None => body,
        }
    }

    /// Runs `encode`, and for a huge answer without holding up other calls.
    pub fn encode<T>(&self, encode: impl FnOnce() -> T) -> T {
        let huge = self.0.answer.lock().bytes > HUGE_ANSWER;
        blocking::in_place(huge, encode)
    }

    /// Runs `parse`, and for a large body off the async threads.
    pub async fn parse<T: Send + 'static>(
        &self,
        parse: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let (body, memory) = (self.0.body.lock().bytes, self.clone());
        let parse = move || parse(&memory);
        if body > HUGE_BODY {
            static THREAD: LazyLock<OneThread> = LazyLock::new(OneThread::default);
            THREAD.run(parse).await
        } else if body > SMALL_BODY {
            blocking::run(parse).await
        } else {
            parse()
        }
    }
}

impl AnswerMemory for Reservation {
    fn try_reserve_answer(&self, bytes: usize) -> Result<bool, Error> {
        let mut answer = self.0.answer.lock();
        answer.check_fits(bytes, MAX_ANSWERS, "the call's answer")?;
        Ok(answer.grow(bytes, SMALL_ANSWER))
    }

    /// Takes memory from clients that have stopped reading. It waits long enough for a client that
    /// has only just stopped to count as one.
    async fn reserve_answer(&self, bytes: usize) -> Result<(), Error> {
        let (unread, give_up) = (&self.0.unread, Instant::now() + 2 * STALLED);
        while !self.try_reserve_answer(bytes)? {
            let now = Instant::now();
            if unread.drop_one_stalled(now) {
                continue;
            }
            if now > give_up || unread.is_empty() {
                return self.try_reserve_answer(bytes)?.then_some(()).ok_or(EXHAUSTED);
            }
            tokio::time::sleep(RETRY).await;
        }
        Ok(())
    }
}

impl Usage {
    /// Refuses for good what is more than the whole pool, since no retry could succeed.
    fn check_fits(&self, more: usize, pool: usize, what: &str) -> Result<(), Error> {
        if self.bytes + more > pool {
            let why = format!("{what} would be past the limit of {pool} bytes; split it");
            return Err(Error::TooLarge(why));
        }
        Ok(())
    }

    /// Returns false if the pool lacks the permits. The first `free` bytes need none.
    fn grow(&mut self, more: usize, free: usize) -> bool {
        let needed = (self.bytes + more).saturating_sub(self.bytes.max(free));
        if needed > 0 {
            let Ok(permits) = self.pool.clone().try_acquire_many_owned(needed as u32) else {
                return false;
            };
            match &mut self.permits {
                Some(held) => held.merge(permits),
                None => self.permits = Some(permits),
            }
        }
        self.bytes += more;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_call_that_is_cancelled_keeps_its_memory_until_its_parsing_ends() {
        let (memory, (finish, finished)) = (Memory::new(), std::sync::mpsc::channel());
        let call = memory.reservation();
        call.reserve_body(SMALL_BODY + 1).and(call.reserve_parsed(MAX_PARSED)).unwrap();
        assert!(futures::FutureExt::now_or_never(call.parse(move |_| finished.recv())).is_none());
        drop(call);

        assert_eq!(memory.reservation().reserve_parsed(MAX_PARSED), Err(EXHAUSTED));
        finish.send(()).unwrap();
        let freed = memory.parsed.acquire_many(MAX_PARSED as u32);
        assert!(tokio::time::timeout(Duration::from_secs(60), freed).await.is_ok());
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn other_calls_run_while_a_huge_answer_is_encoded() {
        let (call, (ran, has_run)) = (Memory::new().reservation(), std::sync::mpsc::channel());
        call.reserve_answer(HUGE_ANSWER + 1).await.unwrap();
        let encoding = tokio::spawn(async move {
            tokio::spawn(async move { ran.send(()) });
            call.encode(|| has_run.recv_timeout(Duration::from_secs(60)))
        });
        assert_eq!(encoding.await.unwrap(), Ok(()));
    }

    #[tokio::test]
    async fn answers_that_are_still_being_made_keep_their_memory_and_small_ones_need_none() {
        let memory = Memory::new();
        let running = memory.reservation();
        running.reserve_answer(MAX_ANSWERS).await.unwrap();
        assert_eq!(memory.reservation().reserve_answer(4 * SMALL_ANSWER).await, Err(EXHAUSTED));
        memory.reservation().reserve_answer(SMALL_ANSWER).await.unwrap();
    }
}
