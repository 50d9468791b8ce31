//! `wasi:http`. The host follows no redirect here: a guest that does makes a new request, checked like any other.

use std::{sync::Arc, time::Duration};

use http_body_util::BodyExt;
use hyper::{Request, Response, Uri};
use tokio::time::{Instant, timeout};
use wasmtime_wasi_http::{Error, RequestOptions, WasiBody, WasiHttpCtx, WasiHttpCtxView, WasiHttpHooks, WasiHttpView};

use super::{admit, is_unavailable_status};
use crate::plugin::{
    capabilities::{Resources, dependencies::UsageLog, grants::origin_of},
    guest::Guest,
};

/// For one instance. Each takes a socket.
const MOST_OPEN_REQUESTS: usize = 64;

type Outcome = Result<(Response<WasiBody>, Box<dyn Future<Output = Result<(), Error>> + Send>), Error>;

/// One instance's side of `wasi:http`.
#[derive(Default)]
pub struct Requests {
    context: WasiHttpCtx,
    sender: Sender,
}

#[derive(Default)]
struct Sender {
    resources: Option<Arc<Resources>>,
    /// What the message in hand has left of its timeout.
    patience: Duration,
    /// Each open request holds a clone.
    open: Arc<()>,
    was_cut_off: bool,
    /// The instance's log for all capabilities. It lives here because the hooks cannot borrow it from elsewhere.
    usage: UsageLog,
}

impl Requests {
    pub fn was_cut_off(&self) -> bool {
        self.sender.was_cut_off
    }

    #[inline]
    pub fn get_usage_log(&mut self) -> &mut UsageLog {
        &mut self.sender.usage
    }
}

impl WasiHttpView for Guest {
    fn http(&mut self) -> WasiHttpCtxView<'_> {
        let Requests { context, sender } = &mut self.reach.http;
        sender.resources.get_or_insert_with(|| self.reach.resources.clone());
        sender.patience = self.stopwatch.patience();
        WasiHttpCtxView { hooks: sender, table: &mut self.table, ctx: context }
    }
}

impl WasiHttpHooks for Sender {
    /// It is set from the granted origin.
    fn set_host_header(&mut self) -> bool {
        false
    }

    fn send_request(
        &mut self,
        request: Request<WasiBody>,
        options: Option<RequestOptions>,
        _response_outcome: Box<dyn Future<Output = Result<(), Error>> + Send>,
    ) -> Box<dyn Future<Output = Outcome> + Send> {
        let started = self.start(request, options.unwrap_or_default());
        Box::new(async move { started?.await })
    }
}

impl Sender {
    fn start(
        &mut self,
        mut request: Request<WasiBody>,
        options: RequestOptions,
    ) -> Result<impl Future<Output = Outcome> + use<>, Error> {
        let (resources, uri) = (self.resources.as_ref().expect("set with each view"), request.uri());
        let named =
            uri.scheme().zip(uri.authority()).and_then(|(scheme, host)| origin_of(&format!("{scheme}://{host}")));
        let origin = admit(resources, &named.unwrap_or_default(), request.method());
        self.was_cut_off |= matches!(origin, Err(Error::DestinationUnavailable));
        let origin = origin?;
        if Arc::strong_count(&self.open) > MOST_OPEN_REQUESTS {
            return Err(Error::ConnectionLimitReached);
        }
        let unavailable = self.usage.record_request(resources.dependencies.get("http", &origin.name)).clone();
        *request.uri_mut() = uri.path_and_query().cloned().map_or_else(Uri::default, Uri::from);
        let (head_limit, open) = (options.first_byte_timeout.unwrap_or(Duration::MAX), self.open.clone());
        let response = timeout(head_limit.min(self.patience), origin.send(request, Instant::now() + self.patience));
        Ok(async move {
            let counted = move |frame| {
                let _while_the_body_lives = &open;
                frame
            };
            let response = response.await.unwrap_or(Err(Error::HttpResponseTimeout));
            if !response.as_ref().is_ok_and(|response| !is_unavailable_status(response.status())) {
                unavailable.set();
            }
            let record_body_failure = move |error| {
                if !matches!(error, Error::HttpResponseBodySize(_)) {
                    unavailable.set();
                }
                error
            };
            let response = response?.map(|body| body.map_frame(counted).map_err(record_body_failure).boxed_unsync());
            Ok((response, Box::new(async { Ok(()) }) as Box<dyn Future<Output = _> + Send>))
        })
    }
}
