//! Redis against memory, and what only a shared store must do.

mod on_store_servers {
    use std::time::Duration;

    use crate::limits::claim::{Claim, Counter, CounterLevel, OwnSpending, Verdict};
    use crate::limits::memory::Memory;
    use crate::limits::redis::Redis;
    use crate::store::ServerUrl;
    use roundhouse_testkit::store_servers::{empty_redis, redis_cli};

    async fn open(url: &str, lease_life: Duration) -> anyhow::Result<Redis> {
        Redis::open(&ServerUrl::parse(url, &["redis"]).unwrap(), lease_life).await
    }

    #[tokio::test]
    #[ignore = "needs Redis; run .ci/stores"]
    async fn redis_answers_random_claims_as_memory_does_and_a_repeated_one_counts_once() {
        let redis = open(&empty_redis(), Duration::from_secs(600)).await.unwrap();
        let (mut memory, mut rng, mut verdicts) = (Memory::default(), fastrand::Rng::with_seed(1), [0; 3]);
        for step in 0..3000 {
            let counters = [1, 1_000_000_000_000].map(|scale| Counter {
                name: format!("{scale}:{}", step / 300).into(),
                limit: 1000 * scale,
                fixed: rng.i64(0..100) * scale,
                each: rng.i64(0..4) * scale,
                life: 600,
                own: Some(OwnSpending {
                    spent: rng.i64(0..500) * scale,
                    version: step - rng.i64(0..3).min(step),
                }),
                seed: (rng.u8(0..20) == 0).then(|| vec![("other".into(), rng.i64(0..300) * scale)]),
            });
            let (least, forced, unseeded) = (rng.i64(0..10), rng.u8(0..9) == 0, rng.u8(0..9) == 0);
            let claim = Claim {
                counters: counters.into(),
                least,
                most: least + rng.i64(0..50),
                forced,
                unseeded,
                buckets: vec![],
            };
            let lease = rng.u64(0..6);
            let expected = memory.claim(lease, &claim);
            for _ in 0..rng.u8(1..3) {
                assert_eq!(redis.claim("this", lease, &claim).await.unwrap(), expected, "step {step}");
            }
            verdicts[[Verdict::Refused, Verdict::Unseeded]
                .iter()
                .position(|it| *it == expected.verdict)
                .unwrap_or(2)] += 1;
        }
        assert!(verdicts.iter().all(|count| *count > 50), "{verdicts:?}");
    }

    #[tokio::test]
    #[ignore = "needs Redis; run .ci/stores"]
    async fn an_expired_lease_is_replaced_by_what_the_ledger_says_of_it() {
        let redis = open(&empty_redis(), Duration::from_millis(200)).await.unwrap();
        let claim = |seed| {
            let own = Some(OwnSpending::default());
            let counter = Counter { name: "c".into(), limit: 100, fixed: 60, life: 600, own, seed, each: 0 };
            Claim { counters: vec![counter], ..Claim::default() }
        };
        assert_eq!(redis.claim("dead", 1, &claim(Some(vec![]))).await.unwrap().verdict, Verdict::Granted(0));
        let mut verdict = Verdict::Refused;
        while verdict == Verdict::Refused {
            verdict = redis.claim("alive", 1, &claim(None)).await.unwrap().verdict;
        }
        assert_eq!(verdict, Verdict::Unseeded);
        let answer = redis.claim("alive", 1, &claim(Some(vec![("dead".into(), 30)]))).await.unwrap();
        assert_eq!(
            (answer.verdict, answer.counters),
            (Verdict::Granted(0), vec![CounterLevel { spent: 30, held: 0 }])
        );
    }

    #[tokio::test]
    #[ignore = "needs Redis; run .ci/stores"]
    async fn a_newer_redis_is_refused_untouched() {
        let url = empty_redis();
        redis_cli("SET roundhouse:schema 2");
        let refusal = open(&url, Duration::ZERO).await.err().unwrap();
        assert!(refusal.to_string().contains("upgrade Roundhouse"));
        assert_eq!([redis_cli("DBSIZE"), redis_cli("GET roundhouse:schema")], ["1", "2"]);
    }
}
