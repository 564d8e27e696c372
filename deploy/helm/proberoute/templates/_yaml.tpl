{{/*
Helm reads a bare n, no or off as false, and y, yes or on as true. Where the config names a request's
parameter, false can only have been `n`, so that is put back. Any other name is lost, so we ask for quotes.
*/}}
{{- define "proberoute.restoreNames" }}
{{- if kindIs "slice" . }}
  {{- range . }}{{ include "proberoute.restoreNames" . }}{{ end }}
{{- else if kindIs "map" . }}
  {{- $section := . }}
  {{- range $key, $value := . }}
    {{- if and (has $key (list "accepts" "params" "rename")) (kindIs "map" $value) }}
      {{- if hasKey $value "false" }}
        {{- $_ := set $value "n" (index $value "false") }}
        {{- $_ := unset $value "false" }}
      {{- end }}
      {{- range $old, $new := $value }}
        {{- if and (eq $key "rename") (kindIs "bool" $new) (not $new) }}{{ $_ := set $value $old "n" }}{{ end }}
      {{- end }}
    {{- else if and (eq $key "drop") (kindIs "slice" $value) (has false $value) }}
      {{- $_ := set $section $key (append (without $value false) "n") }}
    {{- else if or (has $key (list "true" "false")) (and (kindIs "bool" $value) (has $key (list "name" "model" "head" "reference" "passthrough" "of" "route"))) }}
      {{- fail (printf "config: Helm read a name such as y, n, on or off as true or false, at %q; put it in quotes" $key) }}
    {{- else }}
      {{- include "proberoute.restoreNames" $value }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
