//! The deployment's choices, from `policy.yaml`. The comments on keys are what editors show.

mod slots;
mod values;

use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, generate::SchemaSettings};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
pub use slots::{Message, Slot, SlotDefault, SlotKind, SlotOptions};
use values::Override;
pub use values::{LevelTokens, PerStep};

use crate::{Error, Filter, Flow, Precision, Quota, Real, Softmax};

pub const MAX_BEAM: usize = 4096;
pub const MAX_TOP_K: usize = 10_000;
pub const MAX_BATCH: usize = 1024;
pub const MAX_PROFILES: usize = 32;

/// Declares each key once: those of a search, which a profile may override, and the others.
macro_rules! keys {
    (
        search { $($(#[$about:meta])* $key:ident: $kind:ty = $default:expr,)* }
        version { $($(#[$rest_about:meta])* $rest:ident: $rest_kind:ty = $rest_default:expr,)* }
    ) => {
        /// How a version searches, and how a model that reads tokens is prompted.
        #[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        pub struct Policy {
            $($(#[$about])* pub $key: $kind,)*
            $($(#[$rest_about])* pub $rest: $rest_kind,)*
        }

        impl Default for Policy {
            fn default() -> Self {
                Self { $($key: $default,)* $($rest: $rest_default,)* }
            }
        }

        /// Another search over the same weights. Keys that it leaves out are the top level's.
        #[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        pub struct Profile {
            $(
                $(#[$about])*
                #[serde(skip_serializing_if = "Override::is_absent")]
                $key: Override<$kind>,
            )*
            /// The profile to answer with under overload. It is not inherited.
            fallback: Option<String>,
            /// Its own prompt, in place of the top level's `prompt` or `messages`.
            #[serde(skip_serializing_if = "Option::is_none")]
            prompt: Option<String>,
            /// Likewise, as messages for the checkpoint's chat template.
            #[serde(skip_serializing_if = "Option::is_none")]
            messages: Option<Vec<Message>>,
            /// The text around each item's `{sid}`.
            #[serde(skip_serializing_if = "Option::is_none")]
            item: Option<String>,
            /// The text between items.
            #[serde(skip_serializing_if = "Option::is_none")]
            separator: Option<String>,
            /// Newest items of a history that are kept.
            #[serde(skip_serializing_if = "Option::is_none")]
            max_history: Option<usize>,
        }

        impl Profile {
            fn over(&self, top: &Policy) -> Policy {
                let (prompt, messages) = match (&self.prompt, &self.messages) {
                    (None, None) => (top.prompt.clone(), top.messages.clone()),
                    (prompt, messages) => (prompt.clone(), messages.clone()),
                };
                Policy {
                    $($key: self.$key.or(&top.$key),)*
                    prompt,
                    messages,
                    item: self.item.clone().or(top.item.clone()),
                    separator: self.separator.clone().or(top.separator.clone()),
                    max_history: self.max_history.or(top.max_history),
                    fallback: self.fallback.clone(),
                    ..top.clone()
                }
            }
        }
    };
}

keys! {
    search {
        /// SIDs kept per step.
        beam: PerStep<usize> = PerStep::All(128),
        /// Items returned. The default is the last step's beam.
        top_k: Option<usize> = None,
        softmax: Softmax = Softmax::Model,
        /// Whether only SIDs of the catalog are searched.
        constrain: bool = true,
        precision: PerStep<Precision> = PerStep::All(Precision::Bf16),
        /// Divides the logits before the softmax.
        temperature: PerStep<Option<Real>> = PerStep::OFF,
        /// Multiplies a step's log-probability.
        level_weight: PerStep<Option<Real>> = PerStep::OFF,
        /// Multiplies the log-probability of a code that the context holds.
        repetition_penalty: PerStep<Option<Real>> = PerStep::OFF,
        /// Adds a multiple of a catalog column to each item's score.
        boost: Option<Boosting> = None,
        /// Samples without replacement, in place of keeping the best.
        sample: PerStep<Option<bool>> = PerStep::OFF,
        /// Changes every sample.
        seed: Option<u32> = None,
        /// Most children of one beam that are kept.
        max_children: PerStep<Option<usize>> = PerStep::OFF,
        /// What a candidate loses for each better sibling.
        sibling_penalty: PerStep<Option<Real>> = PerStep::OFF,
        /// Most survivors that share a SID prefix.
        quota: PerStep<Option<Quota>> = PerStep::OFF,
        /// Drops survivors whose score is more than this below the best.
        margin: PerStep<Option<Real>> = PerStep::OFF,
        /// Keeps the fewest survivors that hold this share of all survivors' probability.
        top_p: PerStep<Option<Real>> = PerStep::OFF,
        /// Which of the items that share a SID come first, and how many.
        shared_sid: Option<SharedSid> = None,
        /// Whether the history's items are left out, unless a request says otherwise.
        exclude_history: bool = false,
        /// Conditions on catalog columns that hold for every request.
        filter: Option<Filter> = None,
    }
    version {
        /// The profile to answer with under overload.
        fallback: Option<String> = None,
        /// Other searches, which a request picks by name.
        profiles: BTreeMap<String, Profile> = BTreeMap::new(),
        /// Most requests that run together.
        max_batch: usize = 32,
        /// Newest items of a history that are kept.
        max_history: Option<usize> = None,
        /// Most tokens in a request.
        max_context: Option<usize> = None,
        /// How each level's code is spelt, such as `<s_a_{code}>`, or the token ID of its code 0.
        tokens: Option<Vec<LevelTokens>> = None,
        /// The text around `{history}`.
        prompt: Option<String> = None,
        /// The text around each item's `{sid}`.
        item: Option<String> = None,
        /// The text between items.
        separator: Option<String> = None,
        /// Text whose tokens are scored after the SID, such as an end token.
        suffix: Option<String> = None,
        /// Whether the tokenizer's start and end tokens are added to a prompt.
        #[serde(skip_serializing_if = "SpecialTokens::is_default")]
        special_tokens: SpecialTokens = SpecialTokens::Missing,
        /// Further placeholders, which a request fills.
        #[serde(skip_serializing_if = "BTreeMap::is_empty")]
        slots: BTreeMap<String, Slot> = BTreeMap::new(),
        /// In place of `prompt`: messages for the checkpoint's chat template.
        #[serde(skip_serializing_if = "Option::is_none")]
        messages: Option<Vec<Message>> = None,
        /// Variables for the chat template. `enable_thinking` is false unless it is set here.
        #[serde(skip_serializing_if = "Map::is_empty")]
        chat_template_kwargs: Map<String, Value> = Map::new(),
    }
}

/// Whether the tokenizer's start and end tokens are added to a prompt.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SpecialTokens {
    /// Each is added unless the text already has it there.
    #[default]
    Missing,
    /// Both are added, even if that doubles one.
    Always,
    /// Neither is added, as with a chat template.
    Never,
}

impl SpecialTokens {
    /// The default is left out of stored documents, so that older releases can read them.
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// An item's score gains `weight` times its value in `column`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Boosting {
    /// A column of numbers.
    pub(crate) column: String,
    /// Negative to favour low values. The last level's is what stays in the score.
    pub(crate) weight: PerStep<Option<Real>>,
}

/// The order and number of the items that share a SID.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SharedSid {
    /// A catalog column. Without one, items come in the catalog's order.
    pub(crate) order_by: Option<String>,
    /// Whether the highest value comes first.
    pub(crate) descending: bool,
    /// Most items of one SID.
    pub(crate) max: Option<usize>,
}

impl Policy {
    // Inline, so that the large parser is compiled by the command, which optimises less.
    #[inline]
    pub fn from_yaml(text: &str) -> Result<Self, Error> {
        let mut track = serde_path_to_error::Track::new();
        // Otherwise the `NO` of `region: NO` would be false, and `store: 007` would be 7.
        let options =
            serde_saphyr::options! { strict_booleans: true, leading_zero_numbers_as_strings: true };
        let parsed = serde_saphyr::with_deserializer_from_str_with_options(text, options, |yaml| {
            Option::<Self>::deserialize(serde_path_to_error::Deserializer::new(yaml, &mut track))
        });
        parsed.map(Option::unwrap_or_default).map_err(|why| {
            let why = why.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            let (path, why) = (track.path(), why.trim_start_matches("error: "));
            Error::Policy(if path.iter().len() == 0 {
                why.into()
            } else {
                format!("`{path}`: {why}")
            })
        })
    }

    /// The JSON Schema of `policy.yaml`, in the draft that editors know best.
    // Inline, so that only a caller compiles it.
    #[inline]
    pub fn schema() -> Schema {
        SchemaSettings::draft07().into_generator().into_root_schema_for::<Self>()
    }

    /// Whether some search depends on the codes of a level that no item has.
    pub fn reads_whole_levels(&self) -> bool {
        self.resolved().any(|(_, flow)| flow.softmax == Softmax::Level || !flow.constrain)
    }

    /// Whether it gives the codes' token IDs, and so may do without a tokenizer.
    pub fn has_token_ids(&self) -> bool {
        self.tokens.iter().flatten().any(|level| level.run().is_some())
    }

    /// The first key, if any, that makes a prompt more than one text around a history.
    pub fn beyond_history(&self) -> Option<&'static str> {
        let in_profile = |has: fn(&Profile) -> bool| self.profiles.values().any(has);
        let keys = [
            ("slots", !self.slots.is_empty()),
            ("messages", self.messages.is_some() || in_profile(|own| own.messages.is_some())),
            ("prompt", in_profile(|own| own.prompt.is_some())),
            ("item", in_profile(|own| own.item.is_some())),
            ("separator", in_profile(|own| own.separator.is_some())),
            ("max_history", in_profile(|own| own.max_history.is_some())),
        ];
        keys.into_iter().find_map(|(key, set)| set.then_some(key))
    }

    /// The variables that the chat template gets. A search writes no text, so it cannot think.
    pub fn chat_variables(&self) -> Map<String, Value> {
        let mut variables = self.chat_template_kwargs.clone();
        variables.entry("enable_thinking").or_insert(false.into());
        variables
    }

    /// Each flow's name, and the policy with that profile's keys at the top level.
    pub fn resolved(&self) -> impl Iterator<Item = (&str, Policy)> {
        let profiles = self.profiles.iter().map(|(name, own)| (name.as_str(), own.over(self)));
        [(Flow::DEFAULT, self.clone())].into_iter().chain(profiles)
    }
}
