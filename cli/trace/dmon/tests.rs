use proptest::prelude::*;

use super::*;

/// Each row or fault as text. `columns` is as for `--columns`, or empty.
fn parse_with(columns: &str, log: &str) -> Vec<String> {
    let mut parser =
        Parser::new(Some(columns).filter(|it| !it.is_empty()).map(|it| Header::given(it).unwrap()));
    let describe = |row: Row| {
        let values = String::from_iter(row.values().map(|(name, value)| format!(" {name}={value}")));
        let stamp = match row.stamp {
            Stamp::Round(None, round) => round.to_string(),
            stamp => format!("{stamp:?}"),
        };
        format!("{} @{stamp}{values}{}", row.entity, row.fault.map_or(String::new(), |it| format!(" ! {it}")))
    };
    let each = |line| parser.line(line).map_or_else(|it| Some(format!("! {it}")), |row| row.map(describe));
    log.lines().filter_map(each).collect()
}

fn parse(log: &str) -> Vec<String> {
    parse_with("", log)
}

/// A table as nvidia-smi prints it, from lines whose cells are separated by spaces.
fn smi(lines: &[&str], is_csv: bool) -> String {
    let print = |line: &&str| {
        let (hash, cells) = line.strip_prefix('#').map_or((' ', *line), |cells| ('#', cells));
        let cells = cells.split(' ');
        match is_csv {
            true => format!("{hash}{}\n", Vec::from_iter(cells).join(", ")),
            false => format!("{hash}{}\n", String::from_iter(cells.map(|it| format!("{it:>6} ")))),
        }
    };
    lines.iter().map(print).collect()
}

/// A table as dcgmi prints it, from lines whose cells are separated by bars. The entity's column is 10 wide
/// from DCGM 2.4, and 11 or 16 in later releases. A width of 0 gives the right-aligned table of earlier ones.
fn dcgmi(width: usize, lines: &[&str]) -> String {
    let titles = Vec::from_iter(lines[0].split('|').skip(1));
    let print = |line: &&str| {
        let mut cells = line.split('|');
        let mut text = match (width, cells.next().unwrap()) {
            (0, "#Entity") => "# Entity".into(),
            (0, "ID") => "      Id".into(),
            (0, entity) => entity.rsplit_once(' ').map(|(kind, id)| format!("{kind:>8} {id}")).unwrap(),
            (_, entity) => format!("{entity:width$}"),
        };
        for (cell, title) in cells.zip(&titles) {
            let room = if ["DVNAM", "UUID#"].contains(title) { 20 } else { 7 };
            text +=
                &if width == 0 { format!(" {cell:>0$}", room + 1) } else { format!("{cell:0$}", room + 8) };
        }
        text + "\n"
    };
    lines.iter().map(print).collect()
}

#[test]
fn every_format_of_nvidia_smi_gives_the_same_rows() {
    let names =
        "gpu rxpci txpci pwr gtemp mtemp sm mem enc dec pviol tviol fb bar1 ccpm sbecc dbecc pci mclk pclk";
    let units = "Idx MB/s MB/s W C C % % % % % bool MB MB MB errs errs errs MHz MHz";
    let values = "rxpci (MB/s)=1 txpci (MB/s)=2 pwr (W)=3 gtemp (C)=4 sm (%)=6 mem (%)=7 enc (%)=8 dec (%)=9 \
        pviol (%)=10 tviol (bool)=0 fb (MB)=12 bar1 (MB)=13 ccpm (MB)=14 pci (errs)=17 mclk (MHz)=18 pclk (MHz)=19";
    for (titles, formats, time, stamps) in [
        ("", "", "", ["0", "1"]),
        ("Date ", "YYYYMMDD ", "20240102 ", ["Round(Some(2024-01-02), 0)", "Round(Some(2024-01-02), 1)"]),
        ("Time ", "HH:MM:SS ", "03:04:05 ", ["Local(None, 03:04:05)"; 2]),
        ("Date Time ", "YYYYMMDD HH:MM:SS ", "20240102 03:04:05 ", ["Local(Some(2024-01-02), 03:04:05)"; 2]),
        ("Date Time ", "20240102 03:04:04 ", "20240102 03:04:05 ", ["Local(Some(2024-01-02), 03:04:05)"; 2]),
    ] {
        let (names, units) = (format!("#{titles}{names}"), format!("#{formats}{units}"));
        let rows = [5, 2].map(|gpu| format!("{time}{gpu} 1 2 3 4 - 6 7 8 9 10 0 12 13 14 - - 17 18 19"));
        let expected = stamps.map(|stamp| [5, 2].map(|gpu| format!("GPU {gpu} @{stamp} {values}"))).concat();
        for (header, given) in
            [(&[&*names, &units][..], ""), (&[&*names], ""), (&[&*units], ""), (&[], &*names)]
        {
            for is_csv in [false, true] {
                let log = smi(&[header, &[&*rows[0], &rows[1]]].concat(), is_csv).repeat(2);
                assert_eq!(parse_with(given, &log), expected, "{log}");
            }
        }
    }
}

#[test]
fn gpm_metrics_and_mig_instances_keep_their_columns() {
    let names = "#gpu gi_id ci_id pwr temp smutil nvdec3 pcirx pcirx";
    let units = "#Idx Idx Idx W C GPM:% GPM:% GPM:MiB/s GPM:MiB/s";
    let rows = ["0 - - 70 30 - - - -", "0 1 0 - - 5 6 - -", "0 2 0 - - - - 7 8", "0 - - 71 - - - - -"];
    let expected = [
        "GPU 0 @0 pwr (W)=70 temp (C)=30",
        "GPU 0 GI 1 CI 0 @0 smutil (GPM:%)=5 nvdec3 (GPM:%)=6",
        "GPU 0 GI 2 CI 0 @0 pcirx (GPM:MiB/s)=7 pcirx #2 (GPM:MiB/s)=8",
        "GPU 0 @1 pwr (W)=71",
    ];
    for is_csv in [false, true] {
        let log = |header: &[&str]| smi(&[header, &rows].concat(), is_csv);
        assert_eq!(parse(&log(&[names, units])), expected);
        assert_eq!(parse(&log(&[names])), expected);
        assert_eq!(parse_with(names, &log(&[units])), expected);
        assert_eq!(parse(&log(&[units]))[0], "! these units do not tell which columns the log has");
        assert_eq!(parse(&log(&[])), ["! no header names this row's columns"; 4]);
    }
    assert_eq!(parse("# gpu slice sm\n# Idx Id %\n1 4 50"), ["GPU 1 SLICE 4 @0 sm (%)=50"]);
}

#[test]
fn a_csv_file_is_read_as_spreadsheets_save_it() {
    for log in [
        "#Date;Time;gpu;pwr;sm\n#YYYYMMDD;HH:MM:SS;Idx;W;%\n2024-01-02;3:04:05;1;;9\n;;;;",
        "\"#Date\",\"Time\",\"gpu\",\"pwr\",\"sm\"\n\"20240102\",\"03:04:05\",\"1\",\"-\",\"9\"",
        "Run 7,,,,,\n,DATE,TIME,GPU,PWR,SM,,\n0,2024/1/2,3:04:05 AM,1,N/A,9.0,,",
        "sm,note,gpu,Time,pwr,#Date\n9,\"slow, then fast\",1,03:04:05,-,20240102",
        "Date\tTime\tgpu\tpwr\tsm\n20240102\t03:04:05\t1\t-\t9",
    ] {
        assert_eq!(parse(log), ["GPU 1 @Local(Some(2024-01-02), 03:04:05) sm (%)=9"], "{log}");
    }
    for log in [
        "#Entity,DVNAM,POWER,SMACT\nID,,W,\nGPU-I 1,Quadro RTX 6000,,0.125",
        "#Entity;DVNAM;POWER;SMACT\nID;;W;\nGPU-I 1;Quadro RTX 6000;;0,125",
        "#Entity\tDVNAM\tPOWER\tSMACT\nID\t\tW\t\nGPU-I 1\tQuadro RTX 6000\t\t0.125",
        "#Entity\tPOWER\tSMACT\nGPU-I\t1\tN/A\t0.125",
    ] {
        assert_eq!(parse(log), ["GPU-I 1 @0 SMACT=0.125"], "{log}");
    }
}

#[test]
fn what_is_ambiguous_is_left_out_and_named() {
    for (log, expected) in [
        ("#gpu,pwr,sm\n0,\"1,234\",", "GPU 0 @0 ! pwr is '1,234', which is not a plain number"),
        ("#gpu;fb\n0;4.096", "GPU 0 @0 ! fb is '4.096', which is not a plain number"),
        ("#Entity PCIRX\nGPU 0 4.721.644", "GPU 0 @0 ! PCIRX is '4.721.644', which is not a plain number"),
        ("#gpu,pwr,sm\n0,1,234,5", "! it has 4 cells for 3 columns"),
        ("# gpu   pwr    sm\n    0    45", "! it has 2 cells for 3 columns"),
        ("# gpu pwr sm\n0 45 # hot", "! it has 4 cells for 3 columns"),
        (
            "#Date,Time,gpu,sm\n01/02/2024,03:04:05,0,1",
            "! '01/02/2024' is not a date or time in a known form",
        ),
        ("#Time,gpu,sm\n03:04,0,1", "! '03:04' is not a date or time in a known form"),
        ("#Time,gpu,sm\n0.127,0,1", "! '0.127' is not a date or time in a known form"),
        ("3: # gpu sm\n3: 0 1", "! '3:' is not a date or time in a known form"),
        ("# gpu pid type sm\n", "! this header is from nvidia-smi pmon, whose rows are processes"),
        ("#Entity SMACT\nError setting watches", "! 'Error setting watches' is not a row"),
        ("#Entity DVNAM A B\nGPU 0 Quadro RTX 6000", "! it has 4 cells for 4 columns"),
    ] {
        assert_eq!(parse(log), [expected], "{log}");
    }
}

#[test]
fn a_comment_is_no_header_and_a_later_header_replaces_the_first() {
    let log = "# gpu pwr sm\n0 1 2\n# gpu was reset\n# Entity list follows\n0 3 4\n#gpu, fb, bar1\n0, 5, 6";
    let expected =
        ["GPU 0 @0 pwr (W)=1 sm (%)=2", "GPU 0 @1 pwr (W)=3 sm (%)=4", "GPU 0 @2 fb (MB)=5 bar1 (MB)=6"];
    assert_eq!(parse(log), expected);
}

#[test]
fn a_lost_row_does_not_move_later_ones_to_another_round() {
    let rounds = ["GPU 0 @0", "GPU 1 @0", "GPU 1 @1", "GPU 0 @2", "GPU 1 @2"];
    assert_eq!(parse("# gpu sm\n0 -\n1 -\n1 -\n0 -\n1 -"), rounds);
}

#[test]
fn every_spelling_of_the_header_is_read() {
    for header in [
        "# Entity  SMACT  POWER\n  Id   W",
        "#Entity SMACT POWER\nID  #  W",
        "# EntityId SMACT POWER",
        "# Entity Id SMACT POWER",
    ] {
        let log = format!(
            "Started host engine version 1\n{header}\nGPU 0 0.5 N/A\nGPU-I 1 N/W 70\n\n{header}\nGPU 0 1 12...\nWARNING: two\n lines\n\
            GPU 0 LINK 1 2 3\nCPU Core 7 x 4\n# gpu 0 was reset, it seems\nGPU-I 1 1 2 3\nGPU-I 1 5 6\nwhat\ndmon was stopped due to a signal"
        );
        let expected = [
            "GPU 0 @0 SMACT=0.5",
            "GPU-I 1 @0 POWER=70",
            "GPU 0 @1 SMACT=1",
            "GPU 0 LINK 1 @1 SMACT=2 POWER=3",
            "CPU Core 7 @1 POWER=4 ! SMACT is 'x', which is not a plain number",
            "! it has 4 cells for 3 columns",
            "GPU-I 1 @2 SMACT=5 POWER=6",
            "! 'what' is not a row",
        ];
        assert_eq!(parse(&log), expected, "{header}");
    }
}

#[test]
fn texts_and_blanks_of_every_release_leave_the_numbers_in_their_columns() {
    let lines = [
        "#Entity|DRVER|TMPTR|DVNAM|SMACT|UUID#|C2CLNKERR|C2CLNKERR",
        "ID|#|C|||||",
        "GPU 0|535.104.05|41|NVIDIA A100-SXM4-80GB|0.500|GPU-0a1b|1|2",
        "GPU 10|535.104.05|42|Quadro RTX 6000|||3|4",
        "GPU-I 1||N/A|<<<NULL>>>|0.250|MIG-0a1b|5|",
    ];
    let expected = [
        "GPU 0 @0 TMPTR=41 SMACT=0.5 C2CLNKERR=1 C2CLNKERR #2=2",
        "GPU 10 @0 TMPTR=42 C2CLNKERR=3 C2CLNKERR #2=4",
        "GPU-I 1 @0 SMACT=0.25 C2CLNKERR=5",
    ];
    for width in [10, 11, 16] {
        assert_eq!(parse(&dcgmi(width, &lines)), expected, "{width}");
    }
    let trimmed = String::from_iter(dcgmi(16, &lines).lines().map(|it| format!("{}\n", it.trim_end())));
    assert_eq!(parse(&trimmed), expected);
    let fitting = lines.map(|line| line.replace("535.104.05", "470.5.3").replace("C2CLNKERR", "CERR"));
    let old = dcgmi(0, &fitting.each_ref().map(String::as_str));
    assert_eq!(parse(&old), expected.map(|it| it.replace("C2CLNKERR", "CERR")));
}

#[test]
fn a_short_row_of_dcgmi_is_refused_where_its_values_may_have_moved_or_been_cut() {
    for width in [0, 10, 11, 16] {
        assert_eq!(parse(&dcgmi(width, &["#Entity|A|B|C", "GPU 0|1|2"])), ["! it has 3 cells for 4 columns"]);
    }
}

#[test]
fn every_kind_of_entity_is_read_even_where_it_runs_into_its_first_value() {
    let entities = [
        "GPU 0",
        "GPU-I 12",
        "GPU-CI 3",
        "vGPU 41",
        "Switch 2",
        "LINK 259",
        "LINK 4278190339",
        "CPU 1",
        "CX 0",
        "CPU Core 0",
        "CPU Core 10",
        "CPU Core 101",
        "GPU 10 LINK 17",
        "SW 1 LINK 63",
    ];
    for width in [0, 10, 11, 16] {
        for cells in [&["15", "7"][..], &["0.125", "7"], &["N/A", "7"], &["", "7"], &["105"], &["10.5"]] {
            let titles = &["A", "B"][..cells.len()];
            let numbers = titles.iter().zip(cells).filter(|it| it.1.parse::<f64>().is_ok());
            let values = String::from_iter(numbers.map(|(title, cell)| format!(" {title}={cell}")));
            for entity in entities {
                let lines =
                    [format!("#Entity|{}", titles.join("|")), format!("{entity}|{}", cells.join("|"))];
                let log = dcgmi(width, &[&lines[0], &lines[1]]);
                assert_eq!(parse(&log), [format!("{entity} @0{values}")], "{log}");
            }
        }
    }
    assert_eq!(parse("#Entity    CPUUT\nCPU Core 1015"), ["! its entity runs into its first value"]);
}

#[test]
fn times_are_found_wherever_they_are() {
    for log in [
        "# Entity A TIMESTAMP\nGPU 0 1 1700000000.25",
        "#TIMESTAMP Entity A\n1700000000250 GPU 0 1",
        "1700000000.1 #Entity A\n1700000000.2 ID\n1700000000.25 GPU 0 1",
        "# Entity TIMESTAMP A\nGPU 0 2023-11-14T22:13:20.25Z 1",
        "[2023-11-14 22:13:20Z] #Entity A\n[2023-11-14 22:13:20.25Z] GPU 0 1",
        "1700000000,#Entity,A\n1700000000.25,GPU 0,1",
    ] {
        assert_eq!(parse(log), ["GPU 0 @Exact(1700000000250000000) A=1"], "{log}");
    }
    let stamped = "2024-01-02 03:04:04 #gpu, sm\n2024-01-02 03:04:04 #Idx, %\n2024-01-02 03:04:05  7, 99";
    assert_eq!(parse(stamped), ["GPU 7 @Local(Some(2024-01-02), 03:04:05) sm (%)=99"]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4000, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]
    #[test]
    fn no_text_panics_or_gives_a_value_that_json_lacks(
        header in "|# Entity A\n|#Entity    A    B  \n|#gpu, sm\n|1 #Time gpu gi sm\n",
        log in "((# ?)?(Entity|gpu|sm|Idx|W|ID|TIMESTAMP|Date|Time|GPU|CPU Core|LINK|N/A|nan|inf|-|é|[0-9]{1,21}|[0-9:.e-]{1,9}|\\PC)( {0,3}|[,;\"\t]|\n)){0,60}"
    ) {
        let mut parser = Parser::default();
        for line in header.lines().chain(log.lines()) {
            if let Ok(Some(row)) = parser.line(line) {
                prop_assert!(row.values().all(|(_, value)| value.is_finite()));
            }
        }
    }
}
