//! HTTPS and HTTP/2.

use std::sync::Arc;

use roundhouse_testkit::*;
use rustls::pki_types::CertificateDer;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;

/// Writes a new certificate and its key, as Windows would save them.
fn renew(folder: &std::path::Path) -> CertificateDer<'static> {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    for (name, pem) in [("chain", made.cert.pem()), ("key", made.signing_key.serialize_pem())] {
        std::fs::write(folder.join(name), format!("\u{feff}{}", pem.replace('\n', "\r\n"))).unwrap();
    }
    made.cert.der().clone()
}

async fn connect(
    server: &Server,
    trusted: &CertificateDer<'static>,
    protocol: &str,
) -> std::io::Result<TlsStream<TcpStream>> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(trusted.clone()).unwrap();
    let builder =
        rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let mut config = builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![protocol.into()];
    let socket = TcpStream::connect(&server.address).await?;
    tokio_rustls::TlsConnector::from(Arc::new(config)).connect("localhost".try_into().unwrap(), socket).await
}

/// Asks for a streamed completion, in HTTP/2.
async fn ask(
    socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    root: &str,
) -> http::Response<h2::RecvStream> {
    let (mut client, connection) = h2::client::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    let head = http::Request::post(format!("{root}/v1/completions")).body(()).unwrap();
    let (response, mut body) = client.send_request(head, false).unwrap();
    body.send_data(json!({"prompt": "A", "stream": true}).to_string().into(), true).unwrap();
    response.await.unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn both_versions_of_http_are_served_over_tls_and_a_new_certificate_is_noticed() {
    let (folder, fake) = (tempfile::tempdir().unwrap(), Fake::agreeable());
    let (first, [chain, key]) = (renew(folder.path()), ["chain", "key"].map(|name| folder.path().join(name)));
    let server = Server::over(&fake, &format!("tls = {{ certificate = {chain:?}, key = {key:?} }}"), "");
    assert!(server.greeting.contains("curl https://"));
    let mut body = ask(connect(&server, &first, "h2").await.unwrap(), "https://localhost").await.into_body();
    let mut text = Vec::new();
    while let Some(part) = body.data().await {
        text.extend(part.unwrap());
    }
    assert!(text.ends_with(b"data: [DONE]\n\n"));

    std::fs::write(&key, rcgen::KeyPair::generate().unwrap().serialize_pem()).unwrap();
    eventually("the wrong key is refused", || server.log().contains("does not go with"));
    connect(&server, &first, "h2").await.unwrap();
    let second = renew(folder.path());
    eventually("the pair is taken", || server.log().contains("reloaded the config"));
    assert!(connect(&server, &first, "h2").await.is_err());
    let (mut old, mut status) = (connect(&server, &second, "http/1.1").await.unwrap(), [0; 12]);
    old.write_all(b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n").await.unwrap();
    old.read_exact(&mut status).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn in_plain_http2_a_foreign_host_is_refused_and_a_reset_cancels() {
    let fake = Fake::llama_server(Script::Stall(vec![token("a", 1, 1)]));
    let server = Server::over(&fake, "h2c = true", "");
    let connect = || async { TcpStream::connect(&server.address).await.unwrap() };
    assert_eq!(ask(connect().await, "http://evil.example").await.status(), 403);
    let response = ask(connect().await, "http://localhost").await;
    assert_eq!((response.status().as_u16(), fake.open_jobs()), (200, 1));
    drop(response);
    eventually("it is cancelled", || fake.open_jobs() == 0);
    server.get("/health").ok();
}

#[test]
fn an_idle_http2_connection_does_not_hold_up_a_stop() {
    use std::io::{Read, Write};
    let fake = Fake::agreeable();
    let mut server = Server::over(&fake, "h2c = true\ndrain_seconds = 60", "");
    let mut socket = server.send("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n");
    // Empty settings, and `GET /`. This client then answers nothing, not even the ping that goes with a goodbye.
    socket.write_all(b"\0\0\0\x04\0\0\0\0\0\0\0\x0e\x01\x05\0\0\0\x01\x82\x86\x84\x01\x09localhost").unwrap();
    socket.read_exact(&mut [0; 9]).unwrap();
    eventually("it is answered", || server.metric("http_responses_total", "") > 0.0);
    server.signal("-TERM");
    assert!(server.process.wait().unwrap().success() && !server.log().contains("cutting"));
}
