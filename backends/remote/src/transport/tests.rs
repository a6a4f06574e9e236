//! TLS, HTTP/2 and proxies, against servers on loopback. `engine.test` is never resolved: a mock proxy stands for
//! it, or its address is pinned.

use std::sync::atomic::{AtomicUsize, Ordering};

use futures::{StreamExt, TryStreamExt};
use h2::server::SendResponse;
use hyper_util::client::proxy::matcher::Matcher;
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use tempfile::NamedTempFile;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio_rustls::TlsAcceptor;

use super::*;

const OK: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 8\r\n\r\nHTTP/1.1";
const REDIRECT: &[u8] = b"HTTP/1.1 307 Moved\r\nlocation: /whole\r\ncontent-length: 0\r\n\r\n";

async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

async fn read_head(socket: &mut (impl AsyncRead + Unpin)) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(socket.read_u8().await.unwrap().into());
    }
    head
}

/// An engine behind TLS. At `/whole` it replies with the name of the protocol.
struct Engine {
    address: SocketAddr,
    certificate: NamedTempFile,
    connections: Arc<AtomicUsize>,
    /// Gets a message whenever the client cancels a reply.
    cancelled: mpsc::UnboundedReceiver<()>,
}

impl Engine {
    async fn start(protocols: &[&str]) -> Self {
        let identity = rcgen::generate_simple_self_signed(["engine.test".to_owned()]).unwrap();
        let certificate = NamedTempFile::new().unwrap();
        std::fs::write(&certificate, identity.cert.pem()).unwrap();
        let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
        let mut tls =
            ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
                .with_safe_default_protocol_versions()
                .unwrap()
                .with_no_client_auth()
                .with_single_cert(vec![identity.cert.der().clone()], key)
                .unwrap();
        tls.alpn_protocols = protocols.iter().map(|name| name.as_bytes().into()).collect();
        let acceptor = TlsAcceptor::from(Arc::new(tls));
        let (listener, address) = listen().await;
        let (on_cancel, cancelled) = mpsc::unbounded_channel();
        let connections = Arc::new(AtomicUsize::new(0));
        let counter = connections.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                counter.fetch_add(1, Ordering::Relaxed);
                tokio::spawn(serve(acceptor.clone(), socket, on_cancel.clone()));
            }
        });
        Self { address, certificate, connections, cancelled }
    }

    fn options(&self) -> UpstreamOptions {
        UpstreamOptions { ca_file: Some(self.certificate.path().into()), ..options() }
    }

    fn direct_client(&self, options: UpstreamOptions) -> TestClient {
        let url = format!("https://engine.test:{}", self.address.port());
        TestClient::new(&url, options, &Matcher::builder().build(), Some(self.address))
    }
}

async fn serve(acceptor: TlsAcceptor, socket: TcpStream, on_cancel: mpsc::UnboundedSender<()>) {
    socket.set_nodelay(true).unwrap();
    let Ok(mut socket) = acceptor.accept(socket).await else { return };
    if socket.get_ref().1.alpn_protocol() != Some(b"h2") {
        let is_moved = read_head(&mut socket).await.starts_with("GET /moved");
        socket.write_all(if is_moved { REDIRECT } else { OK }).await.unwrap();
        return socket.shutdown().await.unwrap();
    }
    let mut connection =
        h2::server::Builder::new().max_concurrent_streams(100).handshake(socket).await.unwrap();
    while let Some(Ok((request, respond))) = connection.accept().await {
        tokio::spawn(reply_over_http2(request, respond, on_cancel.clone()));
    }
}

async fn reply_over_http2(
    request: Request<h2::RecvStream>,
    mut respond: SendResponse<Bytes>,
    on_cancel: mpsc::UnboundedSender<()>,
) {
    let (head, mut body) = request.into_parts();
    let mut stream = respond.send_response(http::Response::new(()), false).unwrap();
    match head.uri.path() {
        "/whole" => return stream.send_data("HTTP/2".into(), true).unwrap(),
        "/echo" => return stream.send_data(body.data().await.unwrap().unwrap(), true).unwrap(),
        "/flood" => stream.send_data(vec![0; 3 << 20].into(), false).unwrap(),
        _ => stream.send_data("first".into(), false).unwrap(),
    }
    if std::future::poll_fn(|context| stream.poll_reset(context)).await.is_ok() {
        let _ = on_cancel.send(());
    }
}

fn options() -> UpstreamOptions {
    UpstreamOptions {
        connect_timeout: Duration::from_secs(60),
        use_proxy: true,
        ..UpstreamOptions::default()
    }
}

struct TestClient {
    upstream: Arc<Upstream>,
    transport: Transport,
}

impl TestClient {
    fn new(url: &str, options: UpstreamOptions, rules: &Matcher, address: Option<SocketAddr>) -> Self {
        let upstream = Upstream::with_proxy_rules(url.parse().unwrap(), options, rules).unwrap();
        Self { transport: Transport::new(&upstream, address, true), upstream }
    }

    async fn send(&self, path: &str, body: &str) -> Result<(StatusCode, Body), SendError> {
        let method = if body.is_empty() { "GET" } else { "POST" };
        let mut request =
            Request::builder().method(method).uri(self.upstream.url_for(path)).body(()).unwrap();
        *request.headers_mut() = self.upstream.headers.clone();
        let sent = self.transport.send(request, body.into());
        tokio::time::timeout(Duration::from_secs(60), sent).await.expect("the request is stuck")
    }

    async fn text(&self, path: &str, body: &str) -> String {
        let (_, reply) = self.send(path, body).await.unwrap();
        let read = tokio::time::timeout(Duration::from_secs(60), reply.map_ok(Vec::from).try_concat());
        String::from_utf8(read.await.expect("the reply is stuck").unwrap()).unwrap()
    }
}

#[tokio::test]
async fn replies_share_one_http2_connection_and_dropping_one_cancels_it_alone() {
    let mut engine = Engine::start(&["h2", "http/1.1"]).await;
    let client = engine.direct_client(engine.options());
    let (_, mut endless) = client.send("/endless", "").await.unwrap();
    assert_eq!(endless.next().await.unwrap().unwrap(), "first");
    assert_eq!(client.text("/echo", "{}").await, "{}");
    drop(endless);
    engine.cancelled.recv().await.unwrap();
    assert_eq!(client.text("/whole", "").await, "HTTP/2");
    assert_eq!(engine.connections.load(Ordering::Relaxed), 1);
}

#[tokio::test]
async fn more_replies_can_be_open_than_one_http2_connection_allows() {
    let engine = Engine::start(&["h2"]).await;
    let client = engine.direct_client(engine.options());
    let mut open = Vec::new();
    for _ in 0..250 {
        open.push(client.send("/endless", "").await.unwrap());
    }
}

#[tokio::test]
async fn replies_that_go_unread_hold_up_no_other() {
    let engine = Engine::start(&["h2"]).await;
    let client = engine.direct_client(engine.options());
    let mut unread = Vec::new();
    for _ in 0..8 {
        unread.push(client.send("/flood", "").await.unwrap());
    }
    for _ in 0..100 {
        assert_eq!(client.text("/whole", "").await, "HTTP/2");
    }
}

#[tokio::test]
async fn http1_is_spoken_to_a_server_without_http2_and_with_a_host_header() {
    let engine = Engine::start(&["http/1.1"]).await;
    assert_eq!(engine.direct_client(engine.options()).text("/whole", "").await, "HTTP/1.1");

    let engine = Engine::start(&["h2", "http/1.1"]).await;
    let options = UpstreamOptions { headers: vec![("host".into(), "other.test".into())], ..engine.options() };
    assert_eq!(engine.direct_client(options).text("/whole", "").await, "HTTP/1.1");
}

#[tokio::test]
async fn a_redirect_is_not_followed() {
    let engine = Engine::start(&["http/1.1"]).await;
    assert_eq!(engine.direct_client(engine.options()).send("/moved", "").await.unwrap().0, 307);
}

#[tokio::test]
async fn an_untrusted_certificate_is_a_failure_to_connect() {
    let engine = Engine::start(&["h2"]).await;
    let other = Engine::start(&["h2"]).await;
    let outcome = engine.direct_client(other.options()).send("/whole", "").await;
    assert!(matches!(outcome, Err(SendError::Connect(error)) if error.to_string().contains("certificate")));
}

#[tokio::test]
async fn https_is_tunnelled_and_the_proxy_sees_its_own_credentials_but_not_the_key() {
    let engine = Engine::start(&["h2"]).await;
    let (listener, proxy) = listen().await;
    let rules = Matcher::builder().https(format!("http://user:p%40ss@{proxy}")).build();
    let options = UpstreamOptions { key: Some("engine-key".into()), ..engine.options() };
    let client = TestClient::new("https://engine.test", options, &rules, None);
    assert_eq!(client.upstream.proxy.as_ref().unwrap().address.to_string(), format!("http://{proxy}/"));
    tokio::spawn(async move {
        let (mut socket, _) = listener.accept().await.unwrap();
        let head = read_head(&mut socket).await;
        assert!(head.starts_with("CONNECT engine.test:443 "), "{head}");
        assert!(head.contains("Basic dXNlcjpwQHNz") && !head.contains("engine-key"), "{head}");
        socket.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
        let _ = copy_bidirectional(&mut socket, &mut TcpStream::connect(engine.address).await.unwrap()).await;
    });
    assert_eq!(client.text("/whole", "").await, "HTTP/2");
}

#[tokio::test]
async fn plain_http_is_sent_to_the_proxy_with_its_whole_url() {
    let (listener, proxy) = listen().await;
    let rules = Matcher::builder().http(format!("http://user:p%40ss@{proxy}")).build();
    let client = TestClient::new("http://engine.test:8000", options(), &rules, None);
    tokio::spawn(async move {
        let (mut socket, _) = listener.accept().await.unwrap();
        let head = read_head(&mut socket).await;
        assert!(head.starts_with("GET http://engine.test:8000/whole "), "{head}");
        assert!(head.contains("Basic dXNlcjpwQHNz"), "{head}");
        socket.write_all(OK).await.unwrap();
    });
    assert_eq!(client.text("/whole", "").await, "HTTP/1.1");
}

#[tokio::test]
async fn a_socks_proxy_is_given_its_credentials_and_the_host() {
    let (listener, proxy) = listen().await;
    let rules = Matcher::builder().all(format!("socks5h://user:pass@{proxy}")).build();
    let client = TestClient::new("http://engine.test", options(), &rules, None);
    tokio::spawn(async move {
        let (mut socket, _) = listener.accept().await.unwrap();
        let handshake: [(&[u8], &[u8]); 3] = [
            (b"\x05\x01\x02", b"\x05\x02"),
            (b"\x01\x04user\x04pass", b"\x01\x00"),
            (b"\x05\x01\x00\x03\x0bengine.test\x00\x50", b"\x05\x00\x00\x01\0\0\0\0\0\0"),
        ];
        for (expected, answer) in handshake {
            let mut received = vec![0; expected.len()];
            socket.read_exact(&mut received).await.unwrap();
            assert_eq!(received, expected);
            socket.write_all(answer).await.unwrap();
        }
        read_head(&mut socket).await;
        socket.write_all(OK).await.unwrap();
    });
    assert_eq!(client.text("/whole", "").await, "HTTP/1.1");
}

#[tokio::test]
async fn a_proxy_that_refuses_is_a_failure_to_connect_which_names_no_address() {
    let engine = Engine::start(&["h2"]).await;
    let (listener, proxy) = listen().await;
    let rules = Matcher::builder().all(format!("http://user:secret@{proxy}")).build();
    let client = TestClient::new("https://engine.test", engine.options(), &rules, None);
    tokio::spawn(async move {
        let (mut socket, _) = listener.accept().await.unwrap();
        read_head(&mut socket).await;
        socket.write_all(b"HTTP/1.1 407 Denied\r\n\r\n").await.unwrap();
    });
    let Err(SendError::Connect(error)) = client.send("/whole", "").await else { panic!("it connected") };
    let message = format!("{error:#}");
    assert!(message.contains("proxy"), "{message}");
    assert!(["secret", "127.0.0.1", "engine.test"].iter().all(|word| !message.contains(word)), "{message}");
}

#[test]
fn loopback_excluded_hosts_and_backends_that_opt_out_are_not_proxied() {
    let rules = Matcher::builder().all("http://127.0.0.1:1").no(".inside.test, 192.0.2.0/24").build();
    let is_proxied = |host: &str, use_proxy| {
        let url = format!("http://{host}:8000").parse().unwrap();
        Upstream::with_proxy_rules(url, UpstreamOptions { use_proxy, ..options() }, &rules)
            .unwrap()
            .is_proxied()
    };
    let loopback = [
        "localhost",
        "LOCALHOST.",
        "a.localhost",
        "127.0.0.1",
        "127.9.9.9",
        "[::1]",
        "[::ffff:127.0.0.1]",
        "0.0.0.0",
    ];
    for host in loopback.into_iter().chain(["gpu.inside.test", "192.0.2.7"]) {
        assert!(!is_proxied(host, true), "{host}");
    }
    for host in ["engine.test", "localhost.test", "198.51.100.7"] {
        assert!(is_proxied(host, true) && !is_proxied(host, false), "{host}");
    }
}
