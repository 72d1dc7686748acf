//! One entry of a channel's log.

use std::time::SystemTime;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::record::{Record, StoredRecord, json, micros, plausible};

/// The `digest` of an entry that names two versions. Release 0.1 would see only the first, so it
/// would serve withdrawn items and its `gc` would delete the catalog. Since this text is no digest,
/// it refuses the entry, and quotes the text in its error.
const TOO_OLD: &str = "this channel pairs a model with a newer catalog; upgrade recogem";

/// What a channel says to serve.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    /// The version whose weights and policy answer.
    pub version: Record,
    /// The version whose catalog is the channel's newest, if that is not `version`'s own.
    pub catalog: Option<Record>,
    /// When the channel's catalog was published, or was returned to by name. It never falls.
    pub catalog_time: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum StoredEntry {
    Pair {
        digest: String,
        model: StoredRecord,
        catalog: StoredRecord,
        channel_catalog_time: u64,
    },
    Single {
        #[serde(flatten)]
        version: StoredRecord,
        channel_catalog_time: Option<u64>,
    },
}

impl Entry {
    pub(crate) fn new(version: &Record, catalog: &Record, catalog_time: u64) -> Self {
        let catalog = (catalog.version != version.version).then(|| catalog.clone());
        Self { version: version.clone(), catalog, catalog_time }
    }

    /// The version whose catalog is served.
    pub fn catalog_version(&self) -> &Record {
        self.catalog.as_ref().unwrap_or(&self.version)
    }

    /// The one or two versions that it names.
    pub fn records(&self) -> impl Iterator<Item = &Record> {
        std::iter::once(&self.version).chain(&self.catalog)
    }

    /// The latest time in it. Whatever follows it is given a later one.
    pub fn latest(&self) -> u64 {
        self.records().map(|record| record.published).fold(self.catalog_time, u64::max)
    }

    pub(crate) fn parse(bytes: &[u8], number: u64, written: SystemTime) -> Option<Self> {
        // A bucket's times are whole seconds, so the number orders 0.1's entries within one.
        let written = micros(written) + number;
        Some(match serde_json::from_slice(bytes).ok()? {
            StoredEntry::Pair { model, catalog, channel_catalog_time, .. } => {
                let time = plausible(channel_catalog_time)?;
                Self::new(&model.read(written)?, &catalog.read(written)?, time)
            }
            StoredEntry::Single { version, channel_catalog_time } => Self {
                version: version.read(written)?,
                catalog: None,
                catalog_time: channel_catalog_time.map_or(Some(written), plausible)?,
            },
        })
    }

    pub(crate) fn to_bytes(&self) -> Bytes {
        let (version, time) = (self.version.stored(), self.catalog_time);
        json(&match &self.catalog {
            None => StoredEntry::Single { version, channel_catalog_time: Some(time) },
            Some(catalog) => StoredEntry::Pair {
                digest: TOO_OLD.into(),
                model: version,
                catalog: catalog.stored(),
                channel_catalog_time: time,
            },
        })
    }
}

/// A version with its own catalog.
impl From<Record> for Entry {
    fn from(version: Record) -> Self {
        Self { catalog_time: version.catalog_time, version, catalog: None }
    }
}
