//! Failures and wrong bytes on request.

use cudarc::driver::sys::{CUresult::*, *};

use crate::{child::*, driver::*};

#[test]
fn faults_follow_the_seed() {
    let run = |seed| {
        let output = in_child(&[("FAULTS", "cuMemAlloc_v2:0.5:2"), ("SEED", seed)], || {
            enter();
            eprintln!("{:?}", [0; 32].map(|_| unsafe { cuMemAlloc_v2(&mut 0, 1) } as u32));
        });
        output.map(|output| String::from_utf8(output.stderr).unwrap())
    };
    if let Some(first) = run("1") {
        assert!(first.contains('0') && first.contains('2'), "{first}");
        assert!(Some(&first) == run("1").as_ref() && Some(&first) != run("2").as_ref());
    }
}

#[test]
fn a_sticky_error_sticks() {
    passes(&[("FAULTS", "cuCtxSynchronize:1:700")], || unsafe {
        enter();
        assert_eq!([cuCtxSynchronize(), cuMemAlloc_v2(&mut 0, 1)], [CUDA_ERROR_ILLEGAL_ADDRESS; 2]);
    });
}

#[test]
fn only_the_chosen_direction_is_corrupted() {
    for (direction, wrong) in [("", [0, 0]), ("h2d", [0, 1]), ("d2h", [1, 1])] {
        passes(&[("CORRUPT", direction)], || {
            let (filled, copied) = (allocate(100), allocate(100));
            ok(unsafe { cuMemsetD8_v2(filled, 7, 100) });
            ok(write(copied, &[7; 100]));
            assert_eq!(
                [filled, copied].map(|it| read(it, 100).iter().filter(|&&byte| byte != 7).count()),
                wrong
            );
        });
    }
}

#[test]
fn a_misspelt_setting_is_fatal() {
    if let Some(output) = in_child(&[("IMPORTS", "all")], enter) {
        assert!(!output.status.success());
        assert!(String::from_utf8_lossy(&output.stderr).contains("CUDA_DOUBLE_IMPORTS takes one of"));
    }
}
