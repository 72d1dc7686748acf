//! Channels. `channels/NAME/N` holds the channel's Nth [`Pointer`], and is written once.
//!
//! Only a publisher that has seen entry N writes entry N + 1, and no entry is ever deleted. The
//! log thus has no gaps, and its end is found by bisection, with no listing.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, stream};

use crate::{Error, Pointer, REQUESTS_AT_ONCE, Result, Store, names};

const CHANNELS: &str = "channels";

/// The end of a channel's log, as it was when it was read.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Head {
    pub channel: String,
    /// How many times the channel has been set.
    pub length: u64,
    /// `None` if it never was.
    pub version: Option<Pointer>,
}

fn entry(channel: &str, number: u64) -> Result<String> {
    Ok(format!("{}/{number:012}", names::path(CHANNELS, channel)?))
}

impl Store {
    pub async fn head(&self, channel: &str) -> Result<Head> {
        let known = self.lengths.lock().get(channel).copied().unwrap_or(0);
        let mut head = self.head_from(channel, known).await?;
        if known > 0 && head.version.is_none() {
            // The store was emptied, or restored from a backup.
            head = self.head_from(channel, 0).await?;
        }
        self.lengths.lock().insert(channel.into(), head.length);
        Ok(head)
    }

    async fn head_from(&self, channel: &str, known: u64) -> Result<Head> {
        let (mut length, mut stride, mut growing) = (known, 1, true);
        while stride > 0 {
            let exists = self.size_of(&entry(channel, length + stride)?).await?.is_some();
            length += if exists { stride } else { 0 };
            growing &= exists;
            stride = if growing { stride * 2 } else { stride / 2 };
        }
        let version = self.pointer(&entry(channel, length)?).await?;
        Ok(Head { channel: channel.into(), length, version })
    }

    /// Where each channel points.
    pub async fn channels(&self) -> Result<BTreeMap<String, Pointer>> {
        let listed = self.objects.list_with_delimiter(Some(&CHANNELS.into())).await;
        let folders = listed.map_err(|e| self.failed(e))?.common_prefixes;
        let names: Vec<String> = folders.iter().filter_map(names::of).map(String::from).collect();
        let heads = stream::iter(names).map(|name| async move { self.head(&name).await });
        let heads: Vec<Head> = heads.buffer_unordered(REQUESTS_AT_ONCE).try_collect().await?;
        Ok(heads.into_iter().filter_map(|head| Some((head.channel, head.version?))).collect())
    }

    /// Moves a channel on from `head`, or fails with [`Error::Moved`] if someone else has.
    pub(crate) async fn append(&self, head: &Head, version: &Pointer) -> Result<()> {
        if head.version.as_ref() == Some(version)
            || self.create(&entry(&head.channel, head.length + 1)?, version.to_bytes()).await?
        {
            return Ok(());
        }
        Err(Error::Moved(head.channel.clone()))
    }

    /// Moves a channel on from wherever it is.
    pub(crate) async fn point(&self, channel: &str, version: &Pointer) -> Result<()> {
        loop {
            match self.append(&self.head(channel).await?, version).await {
                Err(Error::Moved(_)) => continue,
                done => return done,
            }
        }
    }
}
