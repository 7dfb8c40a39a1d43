//! Reads a refused request's body to its end. Closing on a client that is still sending would reset the connection,
//! and the client would never see the error.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes, HttpBody};
use axum::extract::Request;
use futures_util::{Stream, StreamExt};

/// Makes the body discard its unread rest for a few seconds when it is dropped.
pub async fn add_lingering(request: Request) -> Request {
    request.map(
        |body| if body.is_end_stream() { body } else { Body::from_stream(Lingering(Some(body.into_data_stream()))) },
    )
}

struct Lingering(Option<BodyDataStream>);

impl Stream for Lingering {
    type Item = Result<Bytes, axum::Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        let frame = ready!(self.0.as_mut().map_or(Poll::Ready(None), |frames| frames.poll_next_unpin(context)));
        self.0.take_if(|_| !matches!(frame, Some(Ok(_))));
        Poll::Ready(frame)
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        if let Some(mut frames) = self.0.take() {
            let discard = async move { while let Some(Ok(_)) = frames.next().await {} };
            tokio::spawn(tokio::time::timeout(Duration::from_secs(2), discard));
        }
    }
}
