//! Checks how the HTTP/1.1 client reads replies and reuses its connections.

use std::time::Duration;

use futures::TryStreamExt;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;

use super::*;
use crate::UpstreamOptions;

const CHUNKED: &str = "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nab\r\n3\r\ncde\r\n0\r\n\r\n";
const COUNTED: &str = "HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nabcde";

/// The test plays the engine, on the last connection that was made.
struct Pair {
    connections: Arc<Connections>,
    uri: Uri,
    listener: TcpListener,
    engine: Option<TcpStream>,
    accepted: usize,
}

impl Pair {
    async fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let options =
            UpstreamOptions { connect_timeout: Duration::from_secs(60), ..UpstreamOptions::default() };
        let upstream = Upstream::new(url.parse().unwrap(), options).unwrap();
        let connections = Connections::new(&upstream, None, true).into();
        Self { connections, uri: url.parse().unwrap(), listener, engine: None, accepted: 0 }
    }

    /// The engine answers after its first read, in pieces of up to `piece` bytes, and closes if `closes`.
    async fn ask(&mut self, body: &[u8], reply: &str, piece: usize, closes: bool) -> Result<(u16, Vec<u8>)> {
        let connection = self.connections.open(&self.uri).await?;
        if connection.last_read == 0 {
            (self.engine, self.accepted) = (Some(self.listener.accept().await?.0), self.accepted + 1);
        }
        let engine = async {
            let (socket, mut rng) = (self.engine.as_mut().unwrap(), fastrand::Rng::with_seed(piece as u64));
            socket.set_nodelay(true).unwrap();
            assert!(socket.read(&mut [0; 999]).await.unwrap() > 0);
            let mut rest = reply.as_bytes();
            while let Some(part) =
                rest.split_off(..rng.usize(1..=piece).min(rest.len())).filter(|it| !it.is_empty())
            {
                let _ = socket.write_all(part).await;
                tokio::task::yield_now().await;
            }
            self.engine.take_if(|_| closes);
        };
        let client = async {
            let request = Request::post(&self.uri).body(())?;
            let (status, reply) = self.connections.exchange(connection, request, body).await?;
            Ok((status.as_u16(), reply.map_ok(Vec::from).try_concat().await?))
        };
        futures::join!(client, engine).0
    }
}

#[tokio::test]
async fn replies_in_any_pieces_read_the_same_over_one_connection() {
    let mut pair = Pair::new().await;
    for piece in (1..20).chain([999]) {
        for reply in [CHUNKED, COUNTED, &format!("HTTP/1.1 100 Continue\r\n\r\n{COUNTED}")] {
            assert_eq!(pair.ask(b"{}", reply, piece, false).await.unwrap(), (200, b"abcde".into()));
        }
        let empty = "HTTP/1.1 503 Busy\r\ncontent-length: 0\r\n\r\n";
        assert_eq!(pair.ask(b"{}", empty, piece, false).await.unwrap(), (503, vec![]));
    }
    assert_eq!(pair.accepted, 1);
}

#[tokio::test]
async fn a_connection_that_is_closed_spoilt_or_old_is_not_used_again() {
    let mut pair = Pair::new().await;
    for (reply, closes) in [
        (COUNTED, true),
        ("HTTP/1.1 200 OK\r\n\r\nabcde", true),
        (&COUNTED.replace("OK", "OK\r\nconnection: close"), false),
        (&format!("{COUNTED}more"), false),
        (COUNTED, false),
    ] {
        assert_eq!(pair.ask(b"{}", reply, 1 << 20, closes).await.unwrap().1, b"abcde");
        // Lets the runtime see the socket's end.
        tokio::task::yield_now().await;
    }
    assert_eq!(pair.accepted, 5);
    pair.connections.idle()[0].0 -= 2 * IDLE;
    assert!(pair.connections.latest().is_none());
}

#[tokio::test]
async fn a_reply_that_is_cut_short_or_endless_is_an_error() {
    let mut pair = Pair::new().await;
    for reply in [CHUNKED, COUNTED] {
        for end in 0..reply.len() {
            assert!(pair.ask(b"{}", &reply[..end], 99, true).await.is_err(), "{end}");
        }
    }
    let endless = format!("HTTP/1.1 200 OK\r\na: {}", "a".repeat(2 * MAX_HEAD_BYTES));
    assert!(pair.ask(b"{}", &endless, 9999, false).await.unwrap_err().to_string().contains("a head of over"));
}

#[tokio::test]
async fn a_refusal_is_heard_before_a_large_request_is_sent() {
    let mut pair = Pair::new().await;
    let reply = pair.ask(&vec![b' '; 64 << 20], &COUNTED.replace("200", "413"), 99, false).await;
    assert_eq!(reply.unwrap(), (413, b"abcde".into()));
    assert!(pair.connections.latest().is_none());
}

#[tokio::test]
async fn a_request_on_a_connection_that_was_just_being_closed_is_sent_again_once() {
    for (second_reply, status) in [(COUNTED, Some(StatusCode::OK)), ("", None)] {
        let mut pair = Pair::new().await;
        pair.ask(b"{}", COUNTED, 999, false).await.unwrap();
        let reused = pair.connections.open(&pair.uri).await.unwrap();
        pair.engine = None;
        let engine = async {
            let (mut socket, _) = pair.listener.accept().await.unwrap();
            let mut request = Vec::new();
            while !request.ends_with(b"whole") {
                assert!(socket.read_buf(&mut request).await.unwrap() > 0);
            }
            assert!(request.starts_with(b"POST"));
            socket.write_all(second_reply.as_bytes()).await.unwrap();
        };
        let request = Request::post(&pair.uri).body(()).unwrap();
        let (outcome, ()) = futures::join!(pair.connections.exchange(reused, request, b"whole"), engine);
        assert_eq!(outcome.ok().map(|(status, _)| status), status);
    }
}
