use std::{
    any::Any,
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::{buffer::spare_capacity, fs::FallocateFlags, io::Errno};

use super::{Disk, DiskFile};

/// A large write goes to the disk in pieces, so that the device works on one while the next is being
/// copied. Commits of 1 MiB gained a fifth from it; any size from 64 to 512 KiB did about as well.
const PIECE_BYTES: u64 = 128 << 10;

/// On Linux this advice starts to write dirty pages out, and leaves them cached.
fn start_writeback(file: &File, offset: u64, length: u64) {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(
        file,
        offset,
        std::num::NonZeroU64::new(length),
        rustix::fs::Advice::DontNeed,
    );
    #[cfg(not(target_os = "linux"))]
    let _ = (file, offset, length);
}

/// A directory of the operating system's.
#[derive(Debug)]
pub struct OsDisk {
    directory: PathBuf,
    is_read_only: bool,
}

impl OsDisk {
    /// Uses `directory`, and creates it durably if need be.
    pub fn new(directory: impl AsRef<Path>) -> io::Result<Self> {
        let directory = std::path::absolute(directory)?;
        let missing: Vec<_> = directory.ancestors().take_while(|path| !path.exists()).collect();
        fs::create_dir_all(&directory)?;
        for parent in missing.into_iter().filter_map(Path::parent) {
            File::open(parent)?.sync_all()?;
        }
        Ok(Self { directory, is_read_only: false })
    }

    /// Opens the files of `directory` only for reading, and takes its lock only if that exists.
    #[doc(hidden)]
    pub fn read_only(directory: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self { directory: fs::canonicalize(directory)?, is_read_only: true })
    }

    fn options(&self) -> fs::OpenOptions {
        let mut options = File::options();
        options.read(true).write(!self.is_read_only);
        options
    }
}

impl Disk for OsDisk {
    fn blocks(&self) -> bool {
        true
    }

    fn lock(&self) -> io::Result<Box<dyn Any + Send + Sync>> {
        let path = self.directory.join("lock");
        if self.is_read_only && !path.exists() {
            return Ok(Box::new(()));
        }
        let file = self.options().create(!self.is_read_only).truncate(false).open(path)?;
        file.try_lock()?;
        Ok(Box::new(file))
    }

    fn list(&self) -> io::Result<Vec<String>> {
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        fs::read_dir(&self.directory)?.map(|entry| entry.map(name)).collect()
    }

    fn create(&self, name: &str) -> io::Result<Arc<dyn DiskFile>> {
        Ok(Arc::new(self.options().create(true).truncate(true).open(self.directory.join(name))?))
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn DiskFile>> {
        Ok(Arc::new(self.options().open(self.directory.join(name))?))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.directory.join(from), self.directory.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.directory.join(name))
    }

    fn available(&self) -> Option<u64> {
        let space = rustix::fs::statvfs(&self.directory).ok()?;
        // Some network and FUSE file systems report no figures at all.
        (space.f_blocks > 0).then(|| space.f_bavail.saturating_mul(space.f_frsize))
    }

    fn sync(&self) -> io::Result<()> {
        File::open(&self.directory)?.sync_all()
    }
}

impl DiskFile for File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            let at = offset + bytes.len() as u64;
            if rustix::io::retry_on_intr(|| {
                rustix::io::pread(self, spare_capacity(&mut bytes), at)
            })? == 0
            {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        bytes.truncate(length);
        Ok(bytes)
    }

    fn write(&self, mut offset: u64, mut bytes: &[u8]) -> io::Result<()> {
        loop {
            let to_boundary = (PIECE_BYTES - offset % PIECE_BYTES) as usize;
            if bytes.len() < to_boundary + PIECE_BYTES as usize {
                return self.write_all_at(bytes, offset);
            }
            self.write_all_at(&bytes[..to_boundary], offset)?;
            start_writeback(self, offset, to_boundary as u64);
            (offset, bytes) = (offset + to_boundary as u64, &bytes[to_boundary..]);
        }
    }

    fn allocate(&self, size: u64) -> io::Result<()> {
        let before = self.size()?;
        if size <= before {
            return Ok(());
        }
        match rustix::fs::fallocate(self, FallocateFlags::empty(), before, size - before) {
            Ok(()) => Ok(()),
            // Such a file system cannot reserve space, and a full disk is then a failed write.
            Err(Errno::OPNOTSUPP) => self.set_len(size),
            Err(error) => {
                // ext4 keeps what it had allocated before it ran out.
                self.set_len(before)?;
                Err(error.into())
            }
        }
    }

    fn backed_bytes(&self) -> io::Result<u64> {
        Ok(self.metadata()?.blocks() * 512)
    }

    #[cfg(target_os = "linux")]
    fn discard(&self, offset: u64, length: u64) {
        let _ = rustix::fs::fallocate(
            self,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            offset,
            length,
        );
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}
