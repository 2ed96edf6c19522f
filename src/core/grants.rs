//! What an `atoll.toml` opens up beyond the defaults. For `atoll exec` the file may be a stranger's.

use super::{
    config::{BackendKind, Config},
    text,
};

pub fn of(config: &Config) -> Vec<String> {
    let (Config { sandbox, limits, .. }, default) = (config, Config::default());
    let mut grants = Vec::new();
    grants.extend(sandbox.allow_hosts.iter().map(|host| format!("reach {host}")));
    grants
        .extend(config.registries.values().map(|registry| format!("send ${} to {}", registry.token_env, registry.url)));
    grants.extend(sandbox.dockerfile.iter().map(|file| format!("build {file}, with the network open")));
    grants.extend(sandbox.runtime.iter().map(|runtime| format!("use the container runtime {runtime}")));
    grants.extend(config.services.values().map(|service| format!("run {} as a service", service.image)));
    grants.extend((sandbox.backend != BackendKind::Docker).then(|| format!("run on {:?}", sandbox.backend)));
    let loosened = [
        (sandbox.memory > default.sandbox.memory, format!("use {} of memory", sandbox.memory)),
        (sandbox.disk > default.sandbox.disk, format!("use {} of disk", sandbox.disk)),
        (
            sandbox.processes > default.sandbox.processes,
            format!("start {}", text::count(sandbox.processes as usize, "task")),
        ),
        (limits.output > default.limits.output, format!("write {} of output", limits.output)),
        (
            limits.verify_timeout > default.limits.verify_timeout,
            format!("run for {}", humantime::format_duration(limits.verify_timeout)),
        ),
    ];
    grants.extend(loosened.into_iter().filter_map(|(is_looser, grant)| is_looser.then_some(grant)));
    grants
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tightening_needs_no_approval_and_loosening_does() {
        let grants = |toml| of(&Config::parse(toml).unwrap());
        assert_eq!(grants("setup = 'make'\n[sandbox]\nimage = 'a'\nmemory = '1g'"), [""; 0]);
        assert_eq!(
            grants("[sandbox]\nallow_hosts = ['a.test']\nmemory = '8g'"),
            ["reach a.test", "use 8.0 GiB of memory"]
        );
    }
}
