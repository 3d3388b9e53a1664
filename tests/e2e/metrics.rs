//! Metrics, against the real promtool and Prometheus.

use std::{
    env, fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use gpuferry_client::{Buffer, Device, Transfer};
use serde_json::Value;

use crate::support::{daemon::Daemon, *};

const NO_PROMETHEUS: &str = "it needs Prometheus";

fn tool(name: &str) -> Option<PathBuf> {
    Some(Path::new(&env::var_os("GPUFERRY_TEST_PROMETHEUS")?).join(name)).filter(|path| path.exists())
}

/// The body of the response, if its status is 200.
pub fn get(address: &str, path: &str) -> Option<String> {
    let (mut stream, mut answer) = (TcpStream::connect(address).ok()?, String::new());
    write!(stream, "GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n").ok()?;
    stream.read_to_string(&mut answer).ok()?;
    answer.split_once("\r\n\r\n").filter(|(head, _)| head.contains(" 200 ")).map(|(_, body)| body.into())
}

pub fn address_of(daemon: &Daemon) -> String {
    daemon.log().split("address=").nth(1).unwrap().split_whitespace().next().unwrap().to_owned()
}

/// A daemon that has seen a write, a misaligned read and a failure, and its metrics' address.
fn used_daemon() -> (Daemon, String) {
    used(Daemon::with(|serve| _ = serve.args(["--metrics", "0"])))
}

fn used(daemon: Daemon) -> (Daemon, String) {
    let address = address_of(&daemon);
    let (client, buffer) = (daemon.client(), Buffer::new(Device::Host, 2 * MIB).unwrap());
    client.run(Transfer::write("data:secret").segment(0, &buffer)).unwrap();
    client.run(Transfer::read("data:secret").segment(0, buffer.slice(1, MIB))).unwrap();
    client.run(Transfer::read("data:secret2").segment(0, &buffer)).unwrap_err();
    (daemon, address)
}

#[test]
fn metrics_count_what_happened_and_hold_no_users_text() {
    let (daemon, address) = used_daemon();
    // A connection that never sends a request must not delay other scrapes.
    let _idle = TcpStream::connect(&address).unwrap();
    let text = get(&address, "/metrics").unwrap();
    let value = |parts: &[&str]| -> f64 {
        let line = text
            .lines()
            .find(|line| line.starts_with(parts[0]) && parts.iter().all(|part| line.contains(part)));
        line.unwrap_or_else(|| panic!("{parts:?} is missing from {text}"))
            .rsplit(' ')
            .next()
            .unwrap()
            .parse()
            .unwrap()
    };
    assert_eq!(value(&["gpuferry_transferred_bytes_total", "write", "host"]), 2.0 * MIB as f64);
    assert_eq!(value(&["gpuferry_bounced_bytes_total", "read", "host"]), MIB as f64);
    assert_eq!(value(&["gpuferry_errors_total", "none", "not_found"]), 1.0);
    assert_eq!(value(&["gpuferry_fallbacks_total", "misaligned"]), 1.0);
    assert_eq!(value(&["gpuferry_stage_seconds_count", "copy"]), 1.0);
    assert_eq!((value(&["gpuferry_queue_chunks"]), value(&["gpuferry_pool_used_bytes", "host"])), (0.0, 0.0));
    // Prometheus's text format, unlike OpenMetrics, declares a counter with its suffix and has no end marker.
    assert!(text.contains("# TYPE gpuferry_transfers_total counter\n") && !text.contains("# EOF"));
    assert!(address.starts_with("127.0.0.1:") && !text.contains("secret") && get(&address, "/").is_none());

    let serve = |address: &str| daemon.command(&format!("serve --socket unused.sock --metrics {address}"));
    serve(&address).fails(1, &["cannot serve metrics", "in use"]);
    serve("127.0.0.1:port").fails(2, &["HOST:PORT"]);
    assert!(!Daemon::start().log().contains("metrics"));
}

#[test]
fn promtool_accepts_the_metrics_and_the_alerts_fire() {
    let Some(promtool) = tool("promtool") else { return skip(NO_PROMETHEUS) };
    let (daemon, address) = used_daemon();
    daemon.put("scrape", get(&address, "/metrics").unwrap().as_bytes());
    Command::new(&promtool)
        .args(["check", "metrics"])
        .stdin(fs::File::open(daemon.path("scrape")).unwrap())
        .succeeds();
    let deploy = Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy/prometheus");
    Command::new(&promtool).args(["check", "rules", "alerts.yml"]).current_dir(&deploy).succeeds();
    Command::new(&promtool).args(["test", "rules", "alerts.test.yml"]).current_dir(&deploy).succeeds();
}

#[test]
fn prometheus_scrapes_the_daemon_and_has_data_for_each_of_the_dashboards_queries() {
    let Some(prometheus) = tool("prometheus") else { return skip(NO_PROMETHEUS) };
    require!(is_root() && daemon::can_mount(), "it needs to mount a loop device");
    // Some series exist only with a block device, a cache, a scheduler's job, and work that has not ended.
    let (cache, config) = (scratch(), tempfile::NamedTempFile::new().unwrap());
    let slow = format!("[folders.slow]\npath = {:?}\nbytes_per_second = '1M'", cache.path());
    fs::write(
        &config,
        format!("cache = {{ directories = [{:?}], max_bytes = '1G' }}\n{slow}", cache.path().join("c")),
    )
    .unwrap();
    fs::create_dir(cache.path().join("c")).unwrap();
    fs::File::create(cache.path().join("0")).unwrap().set_len(1 << 30).unwrap();
    let mount = r#"truncate -s 64M "$0/image" && mkfs.ext4 -q "$0/image" && mount -o loop "$0/image" "$0""#;
    let (daemon, address) = used(Daemon::on_mount(Some(mount), |serve| {
        _ = serve.args(["--metrics=0", "--config"]).arg(config.path())
    }));
    let _job = crate::jobs::start(&daemon, 0, "0::/system.slice/slurmstepd.scope/job_7/step_0", "");
    let config = format!(
        "scrape_configs: [{{job_name: gpuferry, scrape_interval: 1s, static_configs: [{{targets: ['{address}']}}]}}]"
    );
    fs::write(cache.path().join("prometheus.yml"), config).unwrap();
    let own = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let mut server = Command::new(prometheus);
    server.args(["--config.file=prometheus.yml", "--storage.tsdb.path=store", "--web.listen-address", &own]);
    let mut server = server.current_dir(&cache).stderr(Stdio::null()).spawn().unwrap();
    let scraped = std::panic::catch_unwind(|| {
        let answer = |query: &str| {
            let encoded = String::from_iter(query.bytes().map(|byte| format!("%{byte:02x}")));
            get(&own, &format!("/api/v1/query?query={encoded}")).unwrap_or_default()
        };
        let written = r#"sum(gpuferry_transferred_bytes_total{direction="write"})"#;
        eventually("Prometheus has the bytes", || answer(written).contains(&format!("\"{}\"", 2 * MIB)));

        let dashboard: Value =
            serde_json::from_str(include_str!("../../deploy/grafana/dashboard.json")).unwrap();
        let targets =
            dashboard["panels"].as_array().unwrap().iter().flat_map(|it| it["targets"].as_array().unwrap());
        assert!(targets.clone().count() > 15);
        for target in targets {
            let query = target["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
            let query = query.replace("$instance", ".*").replace("$drive", ".*");
            eventually(&format!("{query} has data"), || answer(&query).contains(r#""value":"#));
            let legend = target["legendFormat"].as_str().unwrap();
            for label in legend.split("{{").skip(1).map(|rest| rest.split_once("}}").unwrap().0) {
                assert_mentions(&answer(&query), &[&format!("\"{label}\":")]);
            }
        }
        for variable in &dashboard["templating"]["list"].as_array().unwrap()[1..] {
            let arguments = variable["query"].as_str().unwrap().strip_prefix("label_values(").unwrap();
            let (series, label) = arguments.trim_end_matches(')').rsplit_once(", ").unwrap();
            assert_mentions(&answer(&series.replace("$instance", ".*")), &[&format!("\"{label}\":")]);
        }
    });
    server.kill().unwrap();
    server.wait().unwrap();
    assert!(scraped.is_ok());
}
