//! A small HTTP server on loopback, whose answers a test decides.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::TcpSocket,
};
use tokio_rustls::TlsAcceptor;

use crate::runtime::RUNTIME;

#[derive(Debug, Clone, Default)]
pub struct WebRequest {
    /// With its query.
    pub path: String,
    /// By lower-case name. Repeated values are joined by commas.
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

pub enum Answer {
    Status(u16),
    /// 503, with this many seconds in `Retry-After`.
    RetryAfter(u32),
    Body(Vec<u8>),
    Redirect(String),
    After(Duration),
    /// With no header that says so.
    ThenClose,
    Hang,
    Endless,
}

pub struct Web {
    pub origin: String,
    /// In PEM, if it speaks TLS.
    pub certificate: String,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    accepted: AtomicUsize,
    open: AtomicUsize,
    requests: AtomicUsize,
}

impl Web {
    pub fn start(answer: impl Fn(WebRequest) -> Answer + Send + Sync + 'static) -> Self {
        Web::serve(None, Arc::new(answer))
    }

    #[allow(deprecated, reason = "the provider lacks only post-quantum key exchange")]
    pub fn start_tls(answer: impl Fn(WebRequest) -> Answer + Send + Sync + 'static) -> Self {
        let issued = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        let key = PrivatePkcs8KeyDer::from(issued.signing_key.serialize_der());
        let tls =
            ServerConfig::builder().with_no_client_auth().with_single_cert(vec![issued.cert.der().clone()], key.into());
        Web { certificate: issued.cert.pem(), ..Web::serve(Some(Arc::new(tls.unwrap()).into()), Arc::new(answer)) }
    }

    fn serve(tls: Option<TlsAcceptor>, answer: Arc<dyn Fn(WebRequest) -> Answer + Send + Sync>) -> Self {
        let (_runtime, socket) = (RUNTIME.enter(), TcpSocket::new_v4().unwrap());
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let (listener, counts) = (socket.listen(4096).unwrap(), Arc::<Counts>::default());
        let origin = format!("http{}://{}", if tls.is_some() { "s" } else { "" }, listener.local_addr().unwrap());
        let web = Web { origin, certificate: String::new(), counts: counts.clone() };
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (tls, answer, counts) = (tls.clone(), answer.clone(), counts.clone());
                [&counts.accepted, &counts.open].iter().for_each(|count| _ = count.fetch_add(1, SeqCst));
                tokio::spawn(async move {
                    let answer = |request| (counts.requests.fetch_add(1, SeqCst), answer(request)).1;
                    let _ = stream.set_nodelay(true);
                    let _ = match tls {
                        Some(tls) => async { converse(tls.accept(stream).await?, answer).await }.await,
                        None => converse(stream, answer).await,
                    };
                    counts.open.fetch_sub(1, SeqCst);
                });
            }
        });
        web
    }

    pub fn connections_accepted(&self) -> usize {
        self.counts.accepted.load(SeqCst)
    }

    pub fn connections_open(&self) -> usize {
        self.counts.open.load(SeqCst)
    }

    pub fn requests(&self) -> usize {
        self.counts.requests.load(SeqCst)
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    answer: impl Fn(WebRequest) -> Answer,
) -> std::io::Result<()> {
    let (mut stream, mut line) = (BufReader::new(stream), String::new());
    while stream.read_line(&mut line).await? > 0 {
        let mut request =
            WebRequest { path: line.split(' ').nth(1).unwrap_or_default().into(), ..WebRequest::default() };
        loop {
            line.clear();
            stream.read_line(&mut line).await?;
            let Some((name, value)) = line.split_once(':') else { break };
            let values = request.headers.entry(name.to_ascii_lowercase());
            values.and_modify(|values| *values += &format!(",{}", value.trim())).or_insert_with(|| value.trim().into());
        }
        line.clear();
        request.body = vec![0; request.headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
        stream.read_exact(&mut request.body).await?;
        let (status, headers, body) = match answer(request) {
            Answer::Status(status) => (status, String::new(), Vec::new()),
            Answer::RetryAfter(seconds) => (503, format!("Retry-After: {seconds}\r\n"), Vec::new()),
            Answer::Body(body) => (200, String::new(), body),
            Answer::Redirect(to) => (307, format!("Location: {to}\r\n"), Vec::new()),
            Answer::After(delay) => (tokio::time::sleep(delay).await, (200, String::new(), Vec::new())).1,
            Answer::ThenClose => return stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").await,
            Answer::Hang => return stream.read_to_end(&mut Vec::new()).await.map(drop),
            Answer::Endless => {
                stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
                return tokio::io::copy(&mut tokio::io::repeat(b'x'), &mut stream).await.map(drop);
            }
        };
        let head = format!("HTTP/1.1 {status} X\r\n{headers}Content-Length: {}\r\n\r\n", body.len());
        stream.write_all(&[head.as_bytes(), &body].concat()).await?;
        stream.flush().await?;
    }
    Ok(())
}
