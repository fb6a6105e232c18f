# packaging/build-rpm stages the files, which are already stripped and compressed.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none

Name: kvd
Version: %{kvd_version}
Release: 1%{?dist}
Summary: Redis-compatible data server with lossless failover
License: MIT
Requires(pre): /usr/bin/getent /usr/sbin/groupadd /usr/sbin/useradd
# For ExecReload.
Requires: /bin/kill
# For backups to S3 over HTTPS.
Recommends: ca-certificates
Provides: user(kvd) group(kvd)

%description
kvd serves Redis clients, and kvsentinel replaces a master that fails.
They read the config files and snapshots of Redis and Redis Sentinel.

No service is started on installation or restarted by an upgrade.

%install
cp -a %{_sourcedir}/files/. %{buildroot}
mv %{buildroot}/usr/share/zsh/vendor-completions %{buildroot}/usr/share/zsh/site-functions
install -D -m 644 %{_sourcedir}/LICENSE %{buildroot}/usr/share/licenses/kvd/LICENSE
install -d %{buildroot}/var/lib/kvd %{buildroot}/var/lib/kvsentinel

%pre
getent group kvd >/dev/null || groupadd --system kvd
getent passwd kvd >/dev/null ||
    useradd --system --gid kvd --home-dir /var/lib/kvd --shell /usr/sbin/nologin --comment kvd kvd

%post
if [ -d /run/systemd/system ]; then
    systemctl --system daemon-reload || true
fi

%preun
# The argument is 0 for a removal, and 1 for an upgrade.
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
    systemctl --system disable --now kvsentinel.service kvd.service || true
fi

%postun
if [ -d /run/systemd/system ]; then
    systemctl --system daemon-reload || true
fi

%files
/usr/bin/*
/usr/lib/systemd/system/*
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
/usr/share/kvd
%doc /usr/share/doc/kvd
%doc /usr/share/man/man1/*
%license /usr/share/licenses/kvd
%dir %attr(750, kvd, kvd) /etc/kvd
%config(noreplace) %attr(640, kvd, kvd) /etc/kvd/*
%dir %attr(750, kvd, kvd) /var/lib/kvd
%dir %attr(750, kvd, kvd) /var/lib/kvsentinel
