//! What tenants are charged, what the backends cost, and the metrics of both.

use super::*;

#[test]
fn a_fallback_costs_its_own_price_and_reports_group_by_backend_end_user_and_label() {
    let site = Site::new(
        "tenants.a = { keys = ['key-a'], labels.centre = '=1+1', cost_per_month = 1 }
        tenants.b = { keys = ['key-b'], labels.centre = '=1+1' }\ntenants.c.keys = ['key-c']",
    );
    let hosted = format!(
        "[backends.hosted]\ndriver = 'llamacpp'\nurl = '{}'\nprice = {{ input = 29_000, output = 58_000 }}",
        site.engine.url
    );
    site.edit(
        "[backends.old]",
        &format!("{hosted}\n[backends.old]\nprice = {{ input = 100, output = 200 }}"),
    );
    site.edit("[models.m]", "[models.m]\nfallbacks = ['hosted']\nsame_model = ['hosted']");
    let server = site.serve();
    for (key, user) in [("key-a", "ann"), ("key-b", ""), ("key-c", "ann")] {
        server.ask(key, 5, json!({"user": user})).ok();
    }
    server.with("admin", "POST", "/admin/backends/old/drain", Value::Null).ok();
    server.ask("key-a", 5, json!({})).ok();

    let report = |by: &str| {
        let text = server.admin(&format!("/admin/usage?format=csv&by={by}")).ok().text;
        assert_eq!(site.run(&format!("usage --csv --by {by}")), text.trim_end());
        Vec::from_iter(text.lines().skip(1).map(str::to_owned))
    };
    assert_eq!(report("backend"), ["hosted,1,10,0,5,0.02,0,0.58", "old,3,30,0,15,0.06,0,0.006"]);
    assert_eq!(
        report("end_user,backend"),
        [",hosted,1,10,0,5,0.02,0,0.58", ",old,1,10,0,5,0.02,0,0.002", "ann,old,2,20,0,10,0.04,0,0.004"]
    );
    assert_eq!(report("label:centre"), [",1,10,0,5,0.02,0,0.002", "'=1+1,3,30,0,15,0.06,0,0.584"]);
    server.admin("/admin/usage?by=label:center").error(400, "no tenant has the label `center`");

    let near = |name: &str, expected: f64| {
        assert!((server.gauge(name) - expected).abs() < 1e-9, "{name}: {}", server.gauge(name))
    };
    near("cost_total", 0.08);
    near("backend_cost_total", 0.586);
    near("budget_limit{tenant=\"a\",budget=\"cost_per_month\"}", 1.0);
    near("budget_left{tenant=\"a\",budget=\"cost_per_month\"}", 0.96);

    // Each series that the rules in `deploy` name is one that the server has, or has once it counts something.
    let metrics = server.admin("/metrics").text + include_str!("../../../../docs/operating.md");
    let rules = include_str!("../../../../deploy/prometheus-rules.yaml");
    let names = rules
        .split("roundhouse_")
        .skip(1)
        .map(|rest| rest.split(|c: char| !c.is_ascii_lowercase() && c != '_').next().unwrap());
    for name in names.map(|name| name.trim_end_matches("_bucket")) {
        assert!(
            metrics.contains(&format!("roundhouse_{name}")) || metrics.contains(&format!("`{name}`")),
            "{name}"
        );
    }
}
