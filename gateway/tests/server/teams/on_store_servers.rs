//! Replicas that share PostgreSQL and Redis. `.ci/stores` provides those.

use roundhouse_testkit::store_servers::*;

use super::*;
use crate::startup::assert_fails;

const BUDGET: &str = "tenants.a = { keys = ['key-a'], tokens_per_day = 1000 }";

fn stores(store: &str, limits: &str, on_outage: &str) -> String {
    format!("store = '{store}'\nlimits = '{limits}'\non_store_outage = '{on_outage}'\n")
}

fn empty_stores() -> String {
    stores(&empty_postgres(), &empty_redis(), "refuse")
}

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn three_replicas_and_two_hundred_callers_spend_one_budget_and_no_more() {
    // Short replies that leave most of their leases unused, and endless ones.
    for (budget, longest) in [(3000, 20), (10_000, 200), (20_000, 600)] {
        let site = Site::new(&format!(
            "{}tenants.a = {{ keys = ['key-a'], tokens_per_day = {budget} }}",
            empty_stores()
        ));
        let replicas = at_once(3, |_| site.serve());
        let received = at_once(200, |caller| {
            let reply = replicas[caller % 3].ask(
                "key-a",
                fastrand::Rng::with_seed(caller as u64).u32(1..longest),
                json!({}),
            );
            if reply.status == 429 { 0 } else { reply.usage()[0] + reply.usage()[2] }
        });
        replicas.into_iter().for_each(|replica| assert!(replica.stop("-TERM").success()));
        let [requests, prompt, output] = site.totals();
        println!("{} of {budget} tokens were spent", prompt + output);
        assert_eq!((requests, prompt + output), (200, received.iter().sum()));
        assert!((budget * 95 / 100..=budget).contains(&(prompt + output)));
    }
}

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn three_replicas_share_each_rate() {
    let tenants = "tenants.a.keys = [{ key = 'key-a', requests_per_minute = 30 }]
        tenants.b = { keys = ['key-b'], tokens_per_minute = 600 }\ntenants.c = { keys = ['key-c'], max_concurrent = 1 }";
    let site = Site::new(&(empty_stores() + tenants));
    let replicas = at_once(3, |_| site.serve());
    for key in ["key-a", "key-b"] {
        let start = std::time::Instant::now();
        let passed =
            (0..90).filter(|turn| replicas[turn % 3].ask(key, 10, json!({})).status == 200).count() as u64;
        // Both rates refill by one request in two seconds, and a prompt passes before its output is known.
        assert!(
            (30..=30 + (start.elapsed().as_secs() + u64::from(key == "key-b")) / 2).contains(&passed),
            "{passed}"
        );
    }
    for turn in 0..30 {
        replicas[turn % 3].ask("key-c", 1, json!({})).ok();
    }
    let _open = replicas[0].stalled("key-c", 1);
    replicas[1].ask("key-c", 1, json!({})).error(429, "max_concurrent");
}

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn an_order_reaches_every_replica() {
    let tenants = "tenants = { a.keys = ['key-a'], b.keys = ['key-b'] }";
    incidents::orders_hold_everywhere(&Site::new(&(empty_stores() + tenants)));
}

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn a_revocation_reaches_every_replica() {
    keys::revocation_reaches_every_replica(&Site::new(&(empty_stores() + "tenants.a = {}")));
}

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn mishaps_and_reloads_leave_exact_accounts() {
    load::mishaps_leave_exact_accounts(&empty_stores(), 800);
}

#[test]
#[ignore = "needs PostgreSQL, PgBouncer and Redis"]
fn keys_and_accounts_work_through_a_pooler_in_transaction_mode() {
    let pooled = || stores(&empty_postgres_through_a_pooler(), &empty_redis(), "refuse");
    keys::revocation_reaches_every_replica(&Site::new(&(pooled() + "tenants.a = {}")));
    load::mishaps_leave_exact_accounts(&pooled(), 200);
}

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn a_dead_replicas_leases_expire_and_a_live_ones_do_not() {
    let tenants = "tenants.a = { keys = ['key-a'], max_concurrent = 1, tokens_per_day = 1000 }
        tenants.b = { keys = ['key-b'], max_concurrent = 1 }";
    let site = Site::new(&(empty_stores() + tenants));
    let (dead, alive) = (site.serve(), site.serve());
    let _streams = (alive.stalled("key-b", 1), dead.stalled("key-a", 30));
    eventually("the streams are in the ledger", || site.totals()[2] == 31);
    dead.stop("-KILL");
    eventually("its slot is free", || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        alive.ask("key-a", 10, json!({})).status == 200
    });
    // The lease on the budget was renewed in the same moment, but may be found out a sweep later.
    eventually("its budget is free", || {
        alive.ask("key-a", 1, json!({"prompt": vec![9; 999]})).text.contains("has 940")
    });
    assert_eq!(alive.rest("key-a"), 940);
    alive.ask("key-b", 1, json!({})).error(429, "max_concurrent");
}

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn a_redis_that_comes_back_empty_is_rebuilt_from_the_ledger() {
    let site = Site::new(&(empty_stores() + BUDGET));
    let replicas = at_once(3, |_| site.serve());
    for replica in &replicas {
        replica.ask("key-a", 190, json!({})).ok();
    }
    eventually("all is written", || site.totals()[0] == 3);
    let [stopped, one, other] = <[Server; 3]>::try_from(replicas).ok().unwrap();
    stopped.stop("-TERM");
    empty_redis();
    one.ask("key-a", 190, json!({})).ok();
    assert_eq!(other.rest("key-a"), 200);
}

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn while_redis_is_down_slow_or_full_a_replica_refuses_or_counts_alone_and_catches_up() {
    for outage in [Some(Line::Down), Some(Line::Silent), None] {
        let (store, redis) = (empty_postgres(), Relay::to(&empty_redis()));
        let site = Site::new(&(stores(&store, &redis.url, "refuse") + BUDGET));
        let strict = site.serve();
        site.edit("'refuse'", "'serve'");
        let lenient = site.serve();
        strict.ask("key-a", 390, json!({})).ok();
        eventually("it is written", || site.totals()[2] == 390);

        outage.map_or_else(|| drop(redis_cli("CONFIG SET maxmemory 1")), |line| redis.set(line));
        assert_eq!(
            strict.ask("key-a", 1, json!({})).error(503, "store of limits")["code"],
            "store_unavailable"
        );
        lenient.ask("key-a", 290, json!({})).ok();
        lenient.ask("key-a", 1, json!({"prompt": vec![9; 300]})).error(429, "has 300 tokens left");
        // The other half of what was left is the other replica's.
        lenient.ask("key-a", 1, json!({})).error(429, "reserved the rest");
        eventually("it shows", || lenient.gauge("limits_up") == 0.0);

        redis_cli("CONFIG SET maxmemory 0");
        redis.set(Line::Up);
        eventually("Redis has caught up", || {
            strict.ask("key-a", 1, json!({"prompt": vec![9; 999]})).text.contains("has 300 tokens")
        });
    }
}

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn while_postgres_is_down_slow_or_read_only_a_replica_refuses_or_keeps_its_usage_for_later() {
    for outage in [Some(Line::Down), Some(Line::Silent), None] {
        let database = empty_postgres();
        let postgres = Relay::to(&database);
        let site = Site::new(
            &(stores(&postgres.url, &empty_redis(), "refuse") + "tenants.a.tokens_per_day = 999_999"),
        );
        let (key, strict) = (site.run("keys create --tenant a"), site.serve());
        site.edit("'refuse'", "'serve'");
        let lenient = site.serve();

        // A constraint that nothing meets fails every write, as a full disk does.
        let block = "ALTER TABLE roundhouse_batches ADD CONSTRAINT is_full CHECK (false) NOT VALID";
        outage.map_or_else(|| drop(psql(&database, block)), |line| postgres.set(line));
        let mut served = 20;
        for _ in 0..served {
            lenient.ask(&key, 5, json!({})).ok();
        }
        eventually("the strict replica refuses", || {
            let status = strict.ask(&key, 5, json!({})).status;
            served += u64::from(status == 200);
            status == 503
        });
        eventually("it shows", || lenient.gauge("store_up") == 0.0);
        assert_eq!(psql(&database, "SELECT count(*) FROM roundhouse_requests"), "0");

        psql(&database, "ALTER TABLE roundhouse_batches DROP CONSTRAINT IF EXISTS is_full");
        postgres.set(Line::Up);
        eventually("all is written, once", || site.totals()[1..] == [served * 10, served * 5]);
        eventually("the strict replica serves", || strict.ask(&key, 5, json!({})).status == 200);
        assert!(!lenient.log().contains("canary"));
    }
}

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn tls_checks_each_servers_certificate_and_name() {
    let (_, roots) = (empty_redis(), format!("sslrootcert={}", variable("TEST_AUTHORITY")));
    let (by_address, redis_by_address) = (empty_postgres(), variable("TEST_REDIS_TLS"));
    let [postgres, redis] = [&by_address, &redis_by_address].map(|url| url.replace("127.0.0.1", "localhost"));
    let (store, limits) = (format!("{postgres}?sslmode=verify-full&{roots}"), format!("{redis}?{roots}"));
    let site = Site::new(&(stores(&store, &limits, "refuse") + BUDGET));
    let server = site.serve();
    assert_eq!(server.rest("key-a"), 1000);
    let encrypted = "SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = 'roundhouse' AND datname = current_database()";
    assert_eq!(psql(&by_address, encrypted), "t");

    for (store, limits) in [
        (&format!("{postgres}?sslmode=require"), &limits),
        (&format!("{by_address}?{roots}"), &limits),
        (&store, &redis),
        (&store, &format!("{redis_by_address}?{roots}")),
    ] {
        site.configure(&(stores(store, limits, "serve") + BUDGET));
        assert_fails(&mut site.command("serve --config roundhouse.toml --listen 127.0.0.1:0"), "certificate");
    }
}

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn three_replicas_and_two_hundred_callers_spend_one_keys_budget_and_no_more() {
    for (budget, longest) in [(3000, 20), (10_000, 200), (20_000, 600)] {
        let site = Site::new(&(empty_stores() + "tenants.a.tokens_per_day = 1_000_000"));
        let replicas = at_once(3, |_| site.serve());
        let [_, key] = replicas[0].new_key(json!({"tenant": "a", "tokens_per_day": budget}));
        let received = at_once(200, |caller| {
            let output = fastrand::Rng::with_seed(caller as u64).u32(1..longest);
            let reply = replicas[caller % 3].ask(&key, output, json!({}));
            if reply.status == 429 { 0 } else { reply.usage()[0] + reply.usage()[2] }
        });
        replicas.into_iter().for_each(|replica| assert!(replica.stop("-TERM").success()));
        let [requests, prompt, output] = site.totals();
        println!("{} of a key's {budget} tokens were spent", prompt + output);
        assert_eq!((requests, prompt + output), (200, received.iter().sum()));
        assert!((budget * 95 / 100..=budget).contains(&(prompt + output)));
    }
}

#[test]
#[ignore = "needs PostgreSQL, PgBouncer and Redis"]
fn stored_tenants_reach_every_replica() {
    let pooled = stores(&empty_postgres_through_a_pooler(), &empty_redis(), "refuse");
    stored_tenants::a_tenant_is_made_changed_and_removed_on_every_replica(&Site::new(
        &(pooled + "tenants.a = {}"),
    ));
}

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn a_budgets_alerts_come_once() {
    alerts::a_budget_is_told_once_over_replicas_and_restarts(&empty_stores());
}

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn each_stores_outage_is_told_once_through_the_other() {
    let webhook = alerts::Webhook::start();
    let (store, limits) = (Relay::to(&empty_postgres()), Relay::to(&empty_redis()));
    let site = Site::new(&(stores(&store.url, &limits.url, "serve") + &webhook.setting + BUDGET));
    let replicas = at_once(2, |_| site.serve());
    store.set(Line::Down);
    webhook.until("The store of keys and usage is down");
    store.set(Line::Up);
    eventually("the store is back", || replicas.iter().all(|replica| replica.gauge("store_up") == 1.0));
    limits.set(Line::Down);
    webhook.until("The limits store");
    replicas[0].ask("key-a", 1, json!({"prompt": vec![9; 1001]})).error(429, "budget");
    let all = webhook.until("The tenant a");
    assert_eq!(all.iter().filter(|alert| alert["kind"] == "store_down").count(), 2, "{all:?}");
}

#[test]
#[ignore = "needs PostgreSQL and Redis"]
fn a_database_is_backed_up_and_restored() {
    let url = empty_postgres();
    backup::the_guide_is_followed("PostgreSQL", &stores(&url, &empty_redis(), "refuse"), &url);
}
