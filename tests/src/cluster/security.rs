//! ACL and TLS for Apache's servers: their files and flags, and what a client needs to get in.

use std::{
    fs,
    path::{Path, PathBuf},
};

use fairing::remoting::{
    Access, Credentials,
    tls::{Tls, Trust},
};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::{PASSWORD, paths};

const ADMIN: &str = "administrator";
/// May publish and subscribe, and nothing else.
pub const USER: &str = "application";
const SERVER_NAME: &str = "broker.test";

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Security {
    #[default]
    None,
    /// A stock server's: TLS for who asks, with a certificate that it makes up.
    TestModeTls,
    /// ACL 1.0 or 2.0, as the release has it, and TLS only, with a private CA and client certificates.
    Full,
}

pub struct Locksmith {
    security: Security,
    folder: PathBuf,
}

impl Locksmith {
    pub fn new(security: Security, home: &Path) -> Self {
        let folder = home.join("conf");
        let write = |name: &str, text: String| fs::write(folder.join(name), text).unwrap();
        if security == Security::Full {
            let [ca, other] = ["ca", "other-ca"].map(|name| {
                let mut params = CertificateParams::default();
                params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
                params.distinguished_name.push(DnType::CommonName, name);
                CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
            });
            write("ca.pem", ca.pem());
            write("other-ca.pem", other.pem());
            for (file, name) in [("server", SERVER_NAME), ("client", "client.test")] {
                let key = KeyPair::generate().unwrap();
                write(
                    &format!("{file}.pem"),
                    CertificateParams::new([name.into()]).unwrap().signed_by(&key, &ca).unwrap().pem(),
                );
                write(&format!("{file}.key"), key.serialize_pem());
            }
            write("tools.yml", format!("accessKey: {ADMIN}\nsecretKey: {PASSWORD}\n"));
            let account = |name, more| format!("- {{accessKey: {name}, secretKey: {PASSWORD}, {more}}}\n");
            let user = account(USER, "admin: false, defaultTopicPerm: PUB|SUB, defaultGroupPerm: PUB|SUB");
            write("plain_acl.yml", format!("accounts:\n{}{user}", account(ADMIN, "admin: true")));
        }
        Locksmith { security, folder }
    }

    pub fn file(&self, name: &str) -> String {
        self.folder.join(name).display().to_string()
    }

    /// For servers and for Java clients.
    pub fn jvm_flags(&self) -> Vec<String> {
        let sides = ["server", "client"].into_iter().flat_map(|side| {
            let files = [
                ("certPath", format!("{side}.pem")),
                ("keyPath", format!("{side}.key")),
                ("trustCertPath", "ca.pem".into()),
            ];
            files.map(|(name, file)| format!("-Dtls.{side}.{name}={}", self.file(&file)))
        });
        let full = "server.mode=enforcing enable=true test.mode.enable=false server.authClient=true server.need.client.auth=require";
        match self.security {
            Security::None => Vec::new(),
            Security::TestModeTls => {
                vec![
                    "-Dtls.server.mode=permissive".into(),
                    "--add-exports=java.base/sun.security.x509=ALL-UNNAMED".into(),
                ]
            }
            Security::Full => full.split(' ').map(|flag| format!("-Dtls.{flag}")).chain(sides).collect(),
        }
    }

    pub fn broker_keys(&self) -> String {
        let provider = |what: &str, name: &str| {
            format!(
                "{what}Enabled=true\n{what}MetadataProvider=org.apache.rocketmq.auth.{what}.provider.Local{name}MetadataProvider\n"
            )
        };
        match self.security {
            Security::Full if paths::is_apache_4() => "aclEnable=true\n".into(),
            Security::Full => format!(
                "{}{}initAuthenticationUser={{\"username\":\"{ADMIN}\",\"password\":\"{PASSWORD}\"}}\n",
                provider("authentication", "Authentication"),
                provider("authorization", "Authorization")
            ),
            _ => String::new(),
        }
    }

    /// The administrator's.
    pub fn access(&self, name_server: &str) -> Access {
        let (identity, trust) =
            ((self.file("client.pem").into(), self.file("client.key").into()), Trust::Ca(self.file("ca.pem").into()));
        let tls = Tls { trust: Some(trust), identity: Some(identity), server_name: Some(SERVER_NAME.into()) };
        let is_full = self.security == Security::Full;
        let credentials = is_full.then(|| Credentials::new(ADMIN, PASSWORD, None));
        Access { credentials, tls: is_full.then_some(tls), ..Access::plain(name_server) }
    }

    /// What [`USER`] adds to the `[rocketmq]` table.
    pub fn table(&self) -> String {
        let [ca, certificate, key] = ["ca.pem", "client.pem", "client.key"].map(|name| self.file(name));
        match self.security {
            Security::Full => format!(
                "access_key = \"{USER}\"\nsecret_key = \"{PASSWORD}\"\ntls.ca = {ca:?}\ntls.server_name = \"{SERVER_NAME}\"\n\
                 tls.certificate = {certificate:?}\ntls.key = {key:?}\n"
            ),
            _ => String::new(),
        }
    }
}
