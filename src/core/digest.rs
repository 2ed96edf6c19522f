//! SHA-256, in hexadecimal.

use std::io::{self, Read, Write};

use sha2::{Digest, Sha256};

/// A short name for a list of things, which changes if any of them does.
pub fn fingerprint(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update(part.as_ref().len().to_le_bytes());
        hasher.update(part);
    }
    hex::encode(&hasher.finalize()[..16])
}

/// Copies `source` to `sink`, and returns the hash and the length of what passed.
pub fn copy(mut source: impl Read, mut sink: impl Write) -> io::Result<(String, u64)> {
    let (mut hasher, mut buffer, mut length) = (Sha256::new(), vec![0; 64 << 10], 0);
    loop {
        let read = source.read(&mut buffer)?;
        if read == 0 {
            return Ok((hex::encode(hasher.finalize()), length));
        }
        hasher.update(&buffer[..read]);
        sink.write_all(&buffer[..read])?;
        length += read as u64;
    }
}
