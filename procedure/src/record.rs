//! What is stored: a format byte, a CRC32C, and JSON.

use std::time::SystemTime;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{Id, Job, Nonce, Procedure, Status};

const FORMAT: u8 = 1;

/// The record under this id holds the last id that was given out.
pub(crate) const LAST_ID: Id = Id(0);

/// A procedure's state, and what it says about itself in that state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Image {
    pub(crate) kind: String,
    pub(crate) state: Value,
    pub(crate) description: String,
    pub(crate) resources: Vec<String>,
    pub(crate) is_urgent: bool,
    pub(crate) can_abort: bool,
    pub(crate) is_lasting: bool,
}

impl Image {
    /// A state that JSON cannot hold becomes null, which the registry then refuses.
    pub(crate) fn of<P: Procedure>(procedure: &P) -> Self {
        Self {
            kind: P::KIND.into(),
            state: serde_json::to_value(procedure).unwrap_or_default(),
            description: procedure.describe(),
            resources: procedure.resources(),
            is_urgent: procedure.is_urgent(),
            can_abort: procedure.can_abort(),
            is_lasting: procedure.is_lasting(),
        }
    }
}

/// A step that has been begun, and so has to be undone in a rollback.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Begun {
    /// Its place among the steps of all procedures.
    pub(crate) order: u64,
    pub(crate) state: Value,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    /// From its parent up to its root. A root has none.
    pub(crate) ancestors: Vec<Id>,
    pub(crate) image: Image,
    pub(crate) owner: Option<String>,
    pub(crate) nonce: Option<Nonce>,
    pub(crate) submitted: SystemTime,
    pub(crate) is_started: bool,
    pub(crate) begun: Vec<Begun>,
    /// The last of `begun` has not been completed.
    pub(crate) is_mid_step: bool,
    pub(crate) children: u64,
    /// How many of them had finished when it did. Until then, their own records say.
    pub(crate) finished_children: u64,
    /// Only a root has one, and it rolls back the whole family.
    pub(crate) failure: Option<String>,
    pub(crate) is_bypassed: bool,
    pub(crate) ending: Option<(Status, SystemTime)>,
    pub(crate) output: Value,
    pub(crate) is_acknowledged: bool,
}

impl Record {
    pub(crate) fn new(
        Job { image, owner, nonce }: Job,
        ancestors: Vec<Id>,
        now: SystemTime,
    ) -> Self {
        Self {
            ancestors,
            image,
            owner,
            nonce,
            submitted: now,
            is_started: false,
            begun: Vec::new(),
            is_mid_step: false,
            children: 0,
            finished_children: 0,
            failure: None,
            is_bypassed: false,
            ending: None,
            output: Value::Null,
            is_acknowledged: false,
        }
    }

    /// The root of the family of this record, which is stored as `id`.
    pub(crate) fn root(&self, id: Id) -> Id {
        self.ancestors.last().copied().unwrap_or(id)
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.ending.is_some()
    }
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    let json = serde_json::to_vec(value).expect("records hold only what JSON can");
    [&[FORMAT][..], &crc32c::crc32c(&json).to_be_bytes(), &json].concat()
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    match bytes.split_first_chunk::<5>() {
        Some(([FORMAT, checksum @ ..], json))
            if crc32c::crc32c(json).to_be_bytes() == *checksum =>
        {
            serde_json::from_slice(json).map_err(|error| error.to_string())
        }
        Some(([FORMAT, _, _, _, _], _)) => Err("it fails its checksum".into()),
        Some(([format, ..], _)) => Err(format!("it has the unknown format version {format}")),
        None => Err("it is cut short".into()),
    }
}
