//! The URL of a database or Redis server. No message here quotes any part of it.

use std::path::Path;

use url::Url;

use crate::{
    config::values::keyword,
    plugin::grants::{Address, TlsMode},
    remoting::tls::Trust,
};

const ENCODING_ADVICE: &str = "percent-encode any of @ : / ? # in a password, and any @ after the host";

#[derive(Clone, Copy, PartialEq)]
enum SslMode {
    Disable,
    Prefer,
    VerifyCa,
    VerifyFull,
}

/// Takes the parameters for TLS and the time zone out of the URL, since the host applies those itself. `sslrootcert` is
/// relative to `directory`.
pub fn parse_address(text: &str, directory: &Path) -> Result<Address, String> {
    let mut urls = parse_urls(text)?;
    let scheme = urls[0].scheme().to_owned();
    let mut mode = if scheme == "redis" { SslMode::Disable } else { SslMode::Prefer };
    let (mut requires_tls, mut trust, mut time_zone, mut other_pairs) =
        (scheme == "rediss", Trust::System, None, Vec::new());
    for pair in urls[0].query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty()) {
        let (key, value) = url::form_urlencoded::parse(pair.as_bytes()).next().unwrap_or_default();
        match (keyword(&key).replace('-', "").as_str(), keyword(&value).as_str()) {
            ("sslmode", "disable" | "disabled") => mode = SslMode::Disable,
            ("sslmode", "prefer" | "preferred" | "allow") => mode = SslMode::Prefer,
            ("sslmode", "verify-ca") => mode = SslMode::VerifyCa,
            ("sslmode", "require" | "required" | "verify-full" | "verify-identity") => mode = SslMode::VerifyFull,
            ("sslmode", _) => return Err("`sslmode` must be disable, prefer, require, verify-ca or verify-full".into()),
            ("requiressl", "true") | ("sslrootcert", "system") => requires_tls = true,
            ("sslrootcert" | "sslca", _) => (requires_tls, trust) = (true, Trust::Ca(directory.join(&*value))),
            ("timezone", _) => time_zone = Some(parse_time_zone(&value)?),
            // libpq's other names for these, which the driver does not know.
            ("targetsessionattrs", "primary") => other_pairs.push("target_session_attrs=read-write"),
            ("targetsessionattrs", "standby") => other_pairs.push("target_session_attrs=read-only"),
            _ => other_pairs.push(pair),
        }
    }
    let tls = match (mode, trust) {
        (SslMode::Disable, _) if !requires_tls => TlsMode::Disabled,
        (SslMode::Prefer, _) if !requires_tls => TlsMode::Preferred,
        // Anyone can get a certificate from one of the system's roots, so with those the name is always checked.
        (SslMode::VerifyCa, trust @ Trust::Ca(_)) => TlsMode::VerifyCa(trust),
        (_, trust) => TlsMode::VerifyFull(trust),
    };
    let query = other_pairs.join("&");
    for url in &mut urls {
        url.set_query(Some(&*query).filter(|query| !query.is_empty()));
    }
    Ok(Address { url: urls.remove(0), fallback_urls: urls, tls, time_zone })
}

/// One URL for each host, of which only PostgreSQL's may list several. The result is not empty.
fn parse_urls(text: &str) -> Result<Vec<Url>, String> {
    let (scheme, rest) = text.split_once(':').unwrap_or_default();
    let rest = rest.strip_prefix("//").ok_or("the URL is wrong; write // after its scheme, as in SCHEME://HOST")?;
    let (authority, suffix) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    // The authority may have ended within the password, whose parts would be shown as a host, a port or a parameter.
    if suffix.contains('@') {
        return Err(format!("the URL is wrong (it has an @ after a /, ? or #); {ENCODING_ADVICE}"));
    }
    let (user_info, hosts) = authority.split_at(authority.rfind('@').map_or(0, |index| index + 1));
    if hosts.contains(',') && !keyword(scheme).starts_with("postgres") {
        return Err("the URL is wrong; only a PostgreSQL URL can list several hosts".into());
    }
    let urls = hosts.split(',').map(|host| Url::parse(&format!("{scheme}://{user_info}{host}{suffix}")));
    urls.collect::<Result<_, _>>().map_err(|error| format!("the URL is wrong ({error}); {ENCODING_ADVICE}"))
}

fn parse_time_zone(value: &str) -> Result<String, String> {
    // Decoding the query has turned each + into a space.
    let name = value.replace(' ', "+");
    let is_offset = matches!(name.as_bytes(), [b'+' | b'-', b'0'..=b'1', b'0'..=b'9', b':', b'0'..=b'5', b'0'..=b'9']);
    let is_name = name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "/_+-".contains(c));
    if !is_offset && !is_name {
        return Err("`time_zone` must be UTC, an offset such as +08:00, or a name such as Asia/Shanghai".into());
    }
    Ok(if name.eq_ignore_ascii_case("UTC") { "UTC".into() } else { name })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Address, String> {
        parse_address(text, Path::new(""))
    }

    #[test]
    fn a_password_that_ends_the_authority_is_refused_and_not_quoted() {
        for scheme in ["mysql", "postgres", "redis", "rediss"] {
            for password in ["2024?Secret", "2024/Secret", "2024#Secret", "?Secret=1", "x@Secret/y", "x@Secret?a=b"] {
                for separator in ["://", ":"] {
                    let error = parse(&format!("{scheme}{separator}app:{password}@host/db")).unwrap_err();
                    assert!(!error.contains("Secret") && !error.contains("2024"), "{error}");
                }
            }
        }
        assert_eq!(parse("mysql://app:a@b,c%3F@host/db").unwrap().list_hosts(), ["host"]);
        let address = parse("mysql://host/db?password=a&Secret").unwrap();
        assert!(!address.describe_url_error("unknown parameter Secret").to_string().contains("Secret"));
    }

    #[test]
    fn the_tls_mode_follows_the_scheme_and_the_parameters() {
        let ca = || Trust::Ca("ca.pem".into());
        let cases = [
            ("mysql://h", TlsMode::Preferred),
            ("redis://h", TlsMode::Disabled),
            ("rediss://h?sslmode=disable", TlsMode::VerifyFull(Trust::System)),
            ("postgres://h?sslmode=disable", TlsMode::Disabled),
            ("postgres://h?sslmode=require", TlsMode::VerifyFull(Trust::System)),
            ("postgres://h?sslmode=verify-ca", TlsMode::VerifyFull(Trust::System)),
            ("postgres://h?sslrootcert=ca.pem", TlsMode::VerifyFull(ca())),
            ("mysql://h?ssl-mode=VERIFY_CA&ssl-ca=ca.pem", TlsMode::VerifyCa(ca())),
        ];
        for (text, expected) in cases {
            assert_eq!(parse(text).unwrap().tls, expected, "{text}");
        }
    }

    #[test]
    fn every_host_is_listed_and_the_time_zone_is_validated() {
        let address = parse("postgres://u:p@a:1,[::1]:2,%2Frun/db?hostaddr=10.0.0.1&time_zone=+08:00").unwrap();
        assert_eq!(address.list_hosts(), ["a", "[::1]", "/run", "10.0.0.1"]);
        assert_eq!(address.time_zone.as_deref(), Some("+08:00"));
        assert!(parse("postgres://h?time_zone=a'b").is_err() && parse("mysql://a,b/db").is_err());
    }
}
