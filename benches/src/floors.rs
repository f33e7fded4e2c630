//! What the disk and the network cost by themselves.

use std::{
    fs::File,
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    path::Path,
    time::Instant,
};

use hdrhistogram::Histogram;
use owlpost_cli::load::{Schedule, histogram};

/// Events a second, in every measurement of latency.
pub(crate) const RATE: u32 = 1000;

fn measure(count: u32, mut step: impl FnMut() -> io::Result<()>) -> io::Result<Histogram<u64>> {
    let (schedule, mut micros) = (Schedule::starting_shortly(RATE), histogram());
    for event in 0..count {
        schedule.wait_for(event);
        step()?;
        micros += schedule.lateness(event);
    }
    Ok(micros)
}

/// Overwrites space that is already on the disk, which is the cheapest durable write there is.
pub(crate) fn sync(directory: &Path, count: u32) -> io::Result<Histogram<u64>> {
    let path = directory.join("floor");
    let mut file = File::create(&path)?;
    (0..count).try_for_each(|_| file.write_all(&[0; 128]))?;
    file.sync_all()?;
    let mut file = File::options().write(true).open(&path)?;
    measure(count, || file.write_all(&[1; 128]).and_then(|()| file.sync_data()))
}

/// Megabytes a second, appended and synced 4 MiB at a time.
pub(crate) fn bandwidth(directory: &Path, bytes: u64) -> io::Result<f64> {
    let (mut file, block, start) =
        (File::create(directory.join("floor"))?, vec![b'x'; 4 << 20], Instant::now());
    for _ in 0..bytes / block.len() as u64 {
        file.write_all(&block)?;
        file.sync_data()?;
    }
    Ok(bytes as f64 / 1e6 / start.elapsed().as_secs_f64())
}

pub(crate) fn round_trip(count: u32) -> io::Result<Histogram<u64>> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let mut near = TcpStream::connect(listener.local_addr()?)?;
    let (mut far, _) = listener.accept()?;
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    let mut bytes = [0; 128];
    std::thread::spawn(move || {
        while far.read_exact(&mut bytes).and_then(|()| far.write_all(&bytes)).is_ok() {}
    });
    measure(count, || near.write_all(&bytes).and_then(|()| near.read_exact(&mut bytes)))
}
