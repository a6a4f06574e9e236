//! Hanging up. From outside, work that goes on shows only in that the next request must wait for it.

use super::prelude::*;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};

pub(super) const CHECKS: &[Check] = &[
    check!(Advice, neighbour, "Hanging up on one stream leaves another whole."),
    check!(Advice, mid_stream, "Hanging up in mid-stream frees the server.", |p| frees(p, Leave::MidStream)),
    check!(
        Advice,
        early,
        "Hanging up while queued, or before the first token, frees the server.",
        |p| frees(p, Leave::Early)
    ),
    check!(Advice, unstreamed, "Hanging up on a whole reply frees the server.", |p| frees(
        p,
        Leave::Unstreamed
    )),
    check!(Advice, many, "Fifty streams dropped in turn use up no allowance.", |p| frees(p, Leave::InTurn)),
];

/// Some engines look for a closed connection only once a second, and a busy machine adds to that.
const GRACE: Duration = Duration::from_secs(10);
const AT_ONCE: usize = 6;

/// When a client hangs up.
#[derive(Clone, Copy, PartialEq)]
enum Leave {
    MidStream,
    Early,
    Unstreamed,
    InTurn,
}

/// A request that would keep the server busy.
async fn long(p: &Probe, greedy: &Greedy) -> Outcome<Request> {
    let endless = greedy.request.with(json!({"ignore_eos": true}));
    let request = if p.send_once(&endless).await?.is_ok() { &endless } else { &greedy.request };
    Ok(request.with(json!({"max_tokens": p.window().map_or(1000, |window| (window / 2).min(1000))})))
}

async fn abandon(p: &Probe, request: &Request, leave: Leave, usual: Duration) -> Outcome {
    let drop_after = async |request: Request, wait| drop(timeout(wait, p.client.send(&request)).await);
    match leave {
        Leave::MidStream => drop(p.together(&vec![request.cut_after(2); AT_ONCE]).await?),
        Leave::Early => {
            drop(join_all((0..AT_ONCE).map(|_| drop_after(request.streamed(), usual / 20))).await)
        }
        Leave::Unstreamed => drop(join_all((0..AT_ONCE).map(|_| drop_after(request.clone(), usual))).await),
        Leave::InTurn => {
            for _ in 0..50 {
                let sent = p.client.send(&request.cut_after(1)).await;
                if !sent.is_ok_and(|reply| reply.is_ok()) {
                    break;
                }
            }
        }
    }
    p.blame(&if leave == Leave::Unstreamed { request.clone() } else { request.streamed() });
    Ok(())
}

async fn frees(p: &Probe, leave: Leave) -> Outcome {
    let greedy = p.greedy(CHAT).await?;
    let request = long(p, &greedy).await?;
    let before = p.ok(&greedy.request).await?;
    let usual = before.ended - before.sent;
    let started = Instant::now();
    let allowed = usual * 10 + GRACE;
    // Requests that wait behind abandoned ones are as much a sign as a slow one afterwards.
    let left = timeout(
        if leave == Leave::InTurn { allowed * 6 } else { allowed },
        abandon(p, &request, leave, usual),
    )
    .await;
    assure!(left.is_ok(), "streams that still wait after {:.0?}", started.elapsed());
    left.unwrap_or(Ok(()))?;
    // So that the next request cannot overtake those that were dropped.
    sleep(Duration::from_millis(100)).await;
    let after = p.client.patiently(&greedy.request).await.map_err(NotPassed::Failed)?;
    p.blame(&greedy.request);
    assure!(after.is_ok(), "afterwards, {}", after.summary());
    let took = after.ended - after.sent;
    assure!(took <= allowed, "a request that took {usual:.2?} before, and {took:.2?} afterwards");
    Ok(())
}

async fn neighbour(p: &Probe) -> Outcome {
    let greedy = p.greedy(CHAT).await?;
    let dropped = long(p, &greedy).await?.cut_after(1);
    let kept = greedy.request.streamed();
    let (_, reply) = futures::join!(p.send(&dropped), p.firm(&kept));
    p.same(&greedy, &greedy.text, &reply?.said()).await
}
