//! The columns that `nvidia-smi dmon` prints.

/// The columns and units of each letter of `-s`. Newer drivers print more columns, and their forms come first.
const GROUPS: [&[(&str, &str)]; 10] = [
    &[("pwr", "W"), ("gtemp", "C"), ("mtemp", "C")],
    &[("pwr", "W"), ("temp", "C")],
    &[("sm", "%"), ("mem", "%"), ("enc", "%"), ("dec", "%"), ("jpg", "%"), ("ofa", "%")],
    &[("sm", "%"), ("mem", "%"), ("enc", "%"), ("dec", "%")],
    &[("mclk", "MHz"), ("pclk", "MHz")],
    &[("pviol", "%"), ("tviol", "bool")],
    &[("fb", "MB"), ("bar1", "MB"), ("ccpm", "MB")],
    &[("fb", "MB"), ("bar1", "MB")],
    &[("sbecc", "errs"), ("dbecc", "errs"), ("pci", "errs")],
    &[("rxpci", "MB/s"), ("txpci", "MB/s")],
];

/// The columns of `--gpm-metrics`. Those of engines have the engine's number after the name.
const GPM_PERCENTAGES: [&str; 13] = [
    "gract", "smutil", "smocc", "intutil", "mmaact", "dram", "fp64", "fp32", "fp16", "nvenc", "nvdec",
    "nvjpg", "nvofa",
];
const GPM_RATES: [&str; 4] = ["pcitx", "pcirx", "nvlrx", "nvltx"];

/// The parts of a GPU that a column may number: MIG devices, GPU and compute instances, and virtual GPUs.
pub const INSTANCES: [&str; 4] = ["mig", "gi", "ci", "vgpu"];

/// The unit that nvidia-smi prints under a column, for logs that leave the units out.
pub fn unit_of(name: &str) -> Option<&'static str> {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let is_in = |names: &[&str]| names.contains(&name) || names.contains(&stem);
    let selected = GROUPS.iter().copied().flatten().find(|column| column.0 == name).map(|column| column.1);
    selected.or(is_in(&GPM_PERCENTAGES).then_some("GPM:%")).or(is_in(&GPM_RATES).then_some("GPM:MiB/s"))
}

/// The columns that have these units, for logs that leave the names out. Each letter of `-s` has its own
/// sequence of units, but GPM metrics cannot be told apart.
pub fn names_of(mut units: &[&str]) -> Option<Vec<&'static str>> {
    let mut names = Vec::new();
    while !units.is_empty() {
        let is_next = |group: &&[(&str, &str)]| {
            group.len() <= units.len()
                && group.iter().zip(units).all(|(it, unit)| it.1.eq_ignore_ascii_case(unit))
        };
        let group = GROUPS.into_iter().find(is_next)?;
        names.extend(group.iter().map(|column| column.0));
        units = &units[group.len()..];
    }
    Some(names)
}

/// What a column such as `gi_id` numbers.
pub fn kind_of(name: &str) -> &str {
    name.trim_end_matches("id").trim_end_matches(['_', '-'])
}
