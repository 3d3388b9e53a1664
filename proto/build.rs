use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=gpuferry");
    let descriptors = protox::compile(["gpuferry/v1/ferry.proto"], ["."])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), descriptors.encode_to_vec())?;
    tonic_prost_build::configure()
        .extern_path(".gpuferry.v1.AttachRequest", "crate::AttachRequest")
        .compile_fds(descriptors)?;
    Ok(())
}
