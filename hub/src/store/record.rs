//! The format of values in the metadata store: a version byte, and a protobuf message.

use bytes::Bytes;
use prost::Message;

use super::{Metadata, StoreError, Version};

const FORMAT: u8 = 1;

pub(crate) trait Record: Message + Default {
    /// What errors call it.
    const NAME: &str;

    fn to_stored(&self) -> Bytes {
        [vec![FORMAT], self.encode_to_vec()].concat().into()
    }

    fn from_stored(bytes: &[u8]) -> Result<Self, StoreError> {
        match bytes.split_first() {
            Some((&FORMAT, rest)) => Self::decode(rest)
                .map_err(|cause| StoreError::Damaged(format!("{}: {cause}", Self::NAME))),
            Some((&format, _)) => Err(StoreError::UnknownVersion(Self::NAME.into(), format.into())),
            None => Err(StoreError::Damaged(format!("{} is empty", Self::NAME))),
        }
    }
}

pub(crate) async fn get<R: Record>(
    metadata: &dyn Metadata,
    key: &str,
) -> Result<Option<(R, Version)>, StoreError> {
    let stored = metadata.get(key).await?;
    stored.map(|stored| Ok((R::from_stored(&stored.value)?, stored.version))).transpose()
}
