//! An entry as bookies store it: a header, a digest and the payload.

use bytes::{Buf, BufMut, Bytes};
use hmac::{Hmac, Mac};
use sha1::{Digest, Sha1};

use crate::{EntryId, LedgerId};

const HEADER_BYTES: usize = 32;

/// What a bookie demands with each add and fence, once it has seen it for a ledger.
pub(crate) type MasterKey = [u8; 20];

/// The numbers are those of the ledger metadata.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub(crate) enum DigestType {
    Crc32 = 1,
    Hmac = 2,
    Crc32c = 3,
    Dummy = 4,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) id: EntryId,
    /// The end of what the writer had confirmed when it sent this entry.
    pub(crate) confirmed: EntryId,
    /// The payload bytes in the ledger, up to and including this entry's.
    pub(crate) length: u64,
    pub(crate) payload: Bytes,
}

/// Seals and checks the entries of one ledger.
#[derive(Clone, Debug)]
pub(crate) struct Sealer {
    ledger: LedgerId,
    digest_type: DigestType,
    master_key: MasterKey,
    mac_key: [u8; 20],
}

impl Sealer {
    pub(crate) fn new(ledger: LedgerId, digest_type: DigestType, password: &[u8]) -> Self {
        let key = |purpose| Sha1::new_with_prefix(purpose).chain_update(password).finalize().into();
        Self { ledger, digest_type, master_key: key("ledger"), mac_key: key("mac") }
    }

    pub(crate) fn master_key(&self) -> &MasterKey {
        &self.master_key
    }

    /// Appends what precedes the payload.
    pub(crate) fn put_head(&self, entry: &Entry, out: &mut Vec<u8>) {
        let mut header = [0; HEADER_BYTES];
        let mut fields = &mut header[..];
        fields.put_u64(self.ledger.0);
        fields.put_u64(entry.id.0);
        fields.put_i64(entry.confirmed.last_before());
        fields.put_u64(entry.length);
        out.put_slice(&header);
        self.put_digest(&header, &entry.payload, out);
    }

    /// `None` if the digest is wrong, or the entry belongs to another ledger.
    pub(crate) fn open(&self, stored: &Bytes) -> Option<Entry> {
        let (mut header, rest) = stored.split_at_checked(HEADER_BYTES)?;
        let (digest, payload) = rest.split_at_checked(self.digest_bytes())?;
        let mut expected = Vec::with_capacity(digest.len());
        self.put_digest(header, payload, &mut expected);
        (digest == expected && header.get_u64() == self.ledger.0).then(|| Entry {
            id: EntryId(header.get_u64()),
            confirmed: EntryId::after(header.get_i64()),
            length: header.get_u64(),
            payload: stored.slice_ref(payload),
        })
    }

    fn digest_bytes(&self) -> usize {
        match self.digest_type {
            DigestType::Crc32c => 4,
            DigestType::Crc32 => 8,
            DigestType::Hmac => 20,
            DigestType::Dummy => 0,
        }
    }

    fn put_digest(&self, header: &[u8], payload: &[u8], out: &mut Vec<u8>) {
        match self.digest_type {
            DigestType::Crc32c => {
                out.put_u32(crc32c::crc32c_append(crc32c::crc32c(header), payload))
            }
            DigestType::Crc32 => {
                let mut crc = crc32fast::Hasher::new();
                crc.update(header);
                crc.update(payload);
                out.put_u64(crc.finalize().into());
            }
            DigestType::Hmac => {
                let mac = Hmac::<Sha1>::new_from_slice(&self.mac_key).expect("any key length does");
                out.put_slice(
                    &mac.chain_update(header).chain_update(payload).finalize().into_bytes(),
                );
            }
            DigestType::Dummy => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hello() -> Entry {
        Entry { id: EntryId(0), confirmed: EntryId(0), length: 5, payload: "hello".into() }
    }

    fn sealed(sealer: &Sealer) -> Vec<u8> {
        let mut bytes = Vec::new();
        sealer.put_head(&hello(), &mut bytes);
        [&bytes, &hello().payload[..]].concat()
    }

    #[test]
    fn the_key_and_checksum_are_bookkeepers() {
        let sealer = Sealer::new(LedgerId(1), DigestType::Crc32c, b"");
        assert_eq!(sealer.master_key()[..4], [0x85, 0x0b, 0xf1, 0x07]);
        assert_eq!(sealed(&sealer)[32..36], [0xe3, 0xa5, 0xf7, 0x4d]);
    }

    #[test]
    fn a_flipped_cut_or_foreign_entry_is_refused() {
        for digest_type in [DigestType::Crc32c, DigestType::Crc32, DigestType::Hmac] {
            let sealer = Sealer::new(LedgerId(1), digest_type, b"secret");
            let bytes = Bytes::from(sealed(&sealer));
            assert_eq!(sealer.open(&bytes), Some(hello()));
            assert_eq!(Sealer::new(LedgerId(2), digest_type, b"secret").open(&bytes), None);
            for index in 0..bytes.len() {
                let mut flipped = bytes.to_vec();
                flipped[index] ^= 1;
                assert_eq!(sealer.open(&flipped.into()), None);
                assert_eq!(sealer.open(&bytes.slice(..index)), None);
            }
        }
    }
}
