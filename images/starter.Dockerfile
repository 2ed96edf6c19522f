# The sandbox for this repository's languages. `atoll init` wrote it; it is yours to change.
FROM {{ "python:3" if "python" in languages else "buildpack-deps:stable" }}
{% if "javascript" in languages %}
COPY --from=node:lts /usr/local /usr/local
COPY --from=node:lts /opt /opt
{% endif %}
{% if "go" in languages %}
COPY --from=golang:1 /usr/local/go /usr/local/go
ENV PATH=/usr/local/go/bin:$PATH
{% endif %}
{% if "rust" in languages %}
COPY --from=rust:1 /usr/local/rustup /root/.rustup
COPY --from=rust:1 /usr/local/cargo /root/.cargo
ENV PATH=/root/.cargo/bin:$PATH
{% endif %}
{% if "dotnet" in languages %}
COPY --from={{ dotnet_image }} /usr/share/dotnet /usr/share/dotnet
ENV PATH=/usr/share/dotnet:$PATH DOTNET_ROOT=/usr/share/dotnet
{% endif %}
