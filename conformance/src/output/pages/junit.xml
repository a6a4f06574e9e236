<?xml version="1.0" encoding="UTF-8"?>
<testsuites>
  <testsuite name="{{ name }}" tests="{{ checks|length }}" failures="{{ summary.failed - summary.known }}" errors="0" skipped="{{ summary.skipped + summary.unsupported + summary.known }}" time="{{ seconds }}">
{%- for check in checks %}
    <testcase classname="{{ check.group }}" name="{{ check.id }}" time="{{ check.seconds }}">
{%- if check.status == "failed" and not check.known %}
      <failure type="{{ check.level }}" message="{{ check.reason }}">expected: {{ check.expected }}
came: {{ check.reason }}
{% for line in check.curl %}{{ line }}
{% endfor %}</failure>
{%- elif check.status != "passed" %}
      <skipped message="{{ 'known failure' if check.status == 'failed' else check.status }}: {{ check.reason }}"/>
{%- endif %}
    </testcase>
{%- endfor %}
  </testsuite>
</testsuites>
