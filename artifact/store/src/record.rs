//! What a store knows of a version beyond its manifest.
//!
//! Times are microseconds since 1970. They are written into the record, and not taken from its
//! file, so that they survive a copy of the store. They are outside the version's digest.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use recogem_contract::Digest;
use recogem_version::check_name;
use serde::{Deserialize, Serialize};

/// A later time, which is past the year 6000, can only be damage. It could not be shown as a date,
/// and a publisher might find no time after it.
const LATEST: u64 = 1 << 57;

/// A version's name and digest.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pointer {
    pub name: String,
    pub digest: Digest,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Record {
    pub version: Pointer,
    /// When the version was published. It is later than any version that it was built on.
    pub published: u64,
    /// When its catalog was published. A version that keeps its base's catalog keeps this too.
    pub catalog_time: u64,
    /// Release 0.1 recorded no times, so those of its records are the times of their files.
    pub(crate) estimated: bool,
}

/// A [`Record`] as JSON. Release 0.1 reads `name` and `digest`, and ignores the rest.
#[derive(Serialize, Deserialize)]
pub(crate) struct StoredRecord {
    name: String,
    digest: Digest,
    published: Option<u64>,
    catalog_time: Option<u64>,
}

impl StoredRecord {
    /// `written` is the time of the file that held it. `None` if no publisher writes such a record.
    pub fn read(self, written: u64) -> Option<Record> {
        check_name(&self.name).ok()?;
        Some(Record {
            version: Pointer { name: self.name, digest: self.digest },
            published: self.published.map_or(Some(written), plausible)?,
            catalog_time: self.catalog_time.map_or(Some(written), plausible)?,
            estimated: self.published.is_none(),
        })
    }
}

impl Record {
    pub(crate) fn estimate(version: Pointer, written: SystemTime) -> Self {
        let time = micros(written);
        Self { version, published: time, catalog_time: time, estimated: true }
    }

    pub(crate) fn parse(bytes: &[u8], written: SystemTime) -> Option<Self> {
        serde_json::from_slice::<StoredRecord>(bytes).ok()?.read(micros(written))
    }

    pub(crate) fn stored(&self) -> StoredRecord {
        StoredRecord {
            name: self.version.name.clone(),
            digest: self.version.digest,
            published: Some(self.published),
            catalog_time: Some(self.catalog_time),
        }
    }

    pub(crate) fn to_bytes(&self) -> Bytes {
        json(&self.stored())
    }

    pub fn published_at(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_micros(self.published)
    }
}

/// A stored time, unless it is damaged.
pub(crate) fn plausible(time: u64) -> Option<u64> {
    (time <= LATEST).then_some(time)
}

pub(crate) fn micros(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64
}

pub(crate) fn json(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).expect("it holds only strings and numbers").into()
}
