//! libFuzzer on the target that `FUZZ_TARGET` names: see `integration/fuzz`.

#![no_main]

use std::{env, fs, path::PathBuf, sync::LazyLock};

use owlpost_integration::fuzz::{TARGETS, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let name = env::var("FUZZ_TARGET").unwrap_or_default();
    TARGETS.into_iter().find(|target| target.name == name).unwrap_or_else(|| {
        println!("{}", TARGETS.map(|target| target.name).join(" "));
        std::process::exit(i32::from(!name.is_empty()));
    })
});

fn write_samples() {
    let samples = (TARGET.samples)();
    let corpus = PathBuf::from(env::var_os("FUZZ_CORPUS").expect("FUZZ_CORPUS names a folder"));
    for (index, sample) in samples.iter().enumerate() {
        fs::write(corpus.join(format!("sample-{index}")), sample).expect("the folder is writable");
    }
}

libfuzzer_sys::fuzz_target!(init: write_samples(), |input: &[u8]| (TARGET.run)(input));
