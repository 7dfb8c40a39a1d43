//! The page at `/`, built into the binary.

use axum::Router;
use axum::http::header;
use axum::routing::get;

macro_rules! file {
    ($path:literal, $name:literal, $kind:literal) => {
        ($path, concat!("text/", $kind, "; charset=utf-8"), include_str!(concat!("../../playground/", $name)))
    };
}

/// Each file's path, type and text.
const FILES: [(&str, &str, &str); 8] = [
    file!("/", "index.html", "html"),
    file!("/playground/style.css", "style.css", "css"),
    file!("/playground/main.js", "main.js", "javascript"),
    file!("/playground/api.js", "api.js", "javascript"),
    file!("/playground/pane.js", "pane.js", "javascript"),
    file!("/playground/evidence.js", "evidence.js", "javascript"),
    file!("/playground/snippets.js", "snippets.js", "javascript"),
    file!("/playground/example.md", "example.md", "plain"),
];

/// Should text ever be taken for markup, it still could neither run nor call out.
const POLICY: &str = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub fn has_path(path: &str) -> bool {
    FILES.iter().any(|file| file.0 == path)
}

pub fn create_router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.into_iter().fold(Router::new(), |router, (path, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(async move || (headers, text)))
    })
}
