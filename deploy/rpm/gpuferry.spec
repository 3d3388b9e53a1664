# deploy/pack-rpm builds this from the Debian package's files, so that Cargo.toml has the only list of them.
# The scriptlets do what those in deploy/debian do. They use no distribution's macros, since any host builds this.

# The programs are already stripped, and the files must stay as they are.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
# RHEL 8's rpm 4.14 can read these, whatever the defaults of the rpm that builds the package.
%global _binary_payload w6.gzdio
%global _binary_filedigest_algorithm 8
%global _rpmformat 4
# Most hosts only run the daemon, and should not need pkg-config because of gpuferry.pc.
%global __requires_exclude ^/usr/bin/pkg-config$

Name: gpuferry
Version: %{package_version}
Release: %{package_release}
Summary: Moves bytes between files and GPU or host memory
License: Apache-2.0
Source0: data.tar.gz
Source1: LICENSE
Requires: bash, coreutils, grep, sed
Requires: systemd >= 239
Requires(post): bash, coreutils, grep, sed, systemd
Requires(preun): systemd
Requires(postun): coreutils, systemd
# cuFile loads it.
Recommends: numactl-libs

%description
A daemon for each NUMA node shares the host's drives between training jobs, by
GPUDirect Storage or io_uring. NVIDIA's libraries are loaded when they are there.

%install
mkdir -p %{buildroot}
cd %{buildroot}
tar -xzf %{SOURCE0} --no-same-owner
mv usr/lib/*-linux-gnu usr/lib64
sed -i 's|^libdir=.*|libdir=${prefix}/lib64|' usr/lib64/pkgconfig/gpuferry.pc
# rpm finds what a library provides and needs only if the file is executable.
chmod 755 usr/lib64/libgpuferry.so.0
mv usr/share/zsh/vendor-completions usr/share/zsh/site-functions
rm usr/share/doc/gpuferry/copyright
install -D -m 644 %{SOURCE1} usr/share/licenses/gpuferry/LICENSE

%post
systemd-sysusers gpuferry.conf
ldconfig
# An upgrade does not enable the service, so if the operator has disabled it, it stays disabled.
if [ "$1" -eq 1 ]; then
    systemctl --quiet --no-reload enable gpuferry.service || true
fi
[ -d /run/systemd/system ] || exit 0
systemctl daemon-reload
# On an upgrade, restart only the daemons. Their sockets stay open, so clients can reconnect.
if [ "$1" -gt 1 ]; then
    for node in $(/usr/lib/gpuferry/nodes); do
        systemctl try-restart "gpuferry@$node.service" || true
    done
fi
if systemctl --quiet is-enabled gpuferry.service; then
    systemctl start gpuferry.service || true
fi

%preun
[ "$1" -eq 0 ] || exit 0
systemctl --quiet --no-reload disable gpuferry.service || true
if [ -d /run/systemd/system ]; then
    systemctl stop 'gpuferry@*.socket' gpuferry.service || true
fi

%postun
ldconfig
if [ "$1" -eq 0 ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
    rm -rf /run/gpuferry/peers
fi

# rpmbuild fails if the Debian package has a file that these patterns miss.
%files
%dir /etc/gpuferry
%config(noreplace) /etc/gpuferry/*
/usr/bin/*
/usr/include/*
/usr/lib/gpuferry
/usr/lib/systemd/system/*
/usr/lib/systemd/system-generators/*
/usr/lib/sysusers.d/*
/usr/lib64/libgpuferry.*
/usr/lib64/pkgconfig/*
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/doc/gpuferry
%doc /usr/share/man/man1/*
%license /usr/share/licenses/gpuferry
