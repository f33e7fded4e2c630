//! Every fuzz target, on its samples and on seeded mutations of them.

use owlpost_integration::fuzz::TARGETS;

const MUTATIONS: u64 = 60;

fn mutate(mut input: Vec<u8>, random: &mut fastrand::Rng) -> Vec<u8> {
    for _ in 0..random.usize(1..4) {
        let at = random.usize(..=input.len());
        let end = input.len().min(at + random.usize(..3));
        match random.u8(..8) {
            0 => input.truncate(at),
            1 => drop(input.splice(at..end, [0xff; 9])),
            2 => drop(input.splice(at..at, *b"99999999999999999999")),
            3 => drop(input.drain(at..end)),
            _ => input[at..end].fill_with(|| random.u8(..)),
        }
    }
    input
}

#[test]
fn no_target_is_harmed_by_its_samples_or_their_mutations() {
    for target in TARGETS {
        let (samples, random) = ((target.samples)(), &mut fastrand::Rng::with_seed(1));
        let mutation = |_| mutate(samples[random.usize(..samples.len())].clone(), random);
        for input in samples.iter().cloned().chain((0..MUTATIONS).map(mutation)) {
            let is_unharmed = std::panic::catch_unwind(|| (target.run)(&input)).is_ok();
            assert!(is_unharmed, "{}: b\"{}\"", target.name, input.escape_ascii());
        }
    }
}
