//! What the disk and the network cost by themselves, at the rate of the latency measurement.

use std::{
    fs::File,
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    path::Path,
};

use hdrhistogram::Histogram;

use crate::pacing::{Schedule, histogram, micros_since};

fn measure(count: u32, mut step: impl FnMut() -> io::Result<()>) -> io::Result<Histogram<u64>> {
    let (schedule, mut micros) = (Schedule::starting_shortly(), histogram());
    for event in 0..count {
        schedule.wait_for(event);
        step()?;
        micros += micros_since(schedule.time_of(event));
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
