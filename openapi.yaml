openapi: 3.1.0
info:
  title: dsas
  description: An OpenAI-compatible server that answers questions over many documents.
  license:
    name: Apache-2.0
    identifier: Apache-2.0
  version: 0.1.0
paths:
  /health:
    get:
      tags:
      - server
      summary: Whether the process is alive.
      operationId: health
      responses:
        '200':
          description: It is.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Status'
      security:
      - {}
  /metrics:
    get:
      tags:
      - server
      summary: Prometheus metrics.
      operationId: metrics
      responses:
        '200':
          description: The text exposition format.
          content:
            text/plain:
              schema:
                type: string
      security:
      - {}
  /openapi.yaml:
    get:
      tags:
      - server
      summary: This description.
      operationId: openapi
      responses:
        '200':
          description: OpenAPI 3.1.
          content:
            application/yaml: {}
        default:
          description: An error.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ErrorResponse'
  /ready:
    get:
      tags:
      - server
      summary: Whether the model is loaded and the server is not draining.
      operationId: ready
      responses:
        '200':
          description: Ready.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Status'
        '503':
          description: Loading or draining.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ErrorResponse'
      security:
      - {}
  /v1/chat/completions:
    post:
      tags:
      - chat
      summary: Answers a chat, steered by its documents.
      operationId: chat
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/ChatRequest'
        required: true
      responses:
        '200':
          description: The answer. With `stream`, each event holds an `Envelope_ChunkChoice`, and `[DONE]` ends them.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Envelope_ChatChoice'
            text/event-stream:
              schema:
                $ref: '#/components/schemas/StreamEvent'
        default:
          description: An error.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ErrorResponse'
  /v1/chat/completions/render:
    post:
      tags:
      - chat
      summary: Shows the prompt, tokens and spans of a chat request, without running the model.
      operationId: render
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/ChatRequest'
        required: true
      responses:
        '200':
          description: What the model would see.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Rendered'
        default:
          description: An error.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ErrorResponse'
  /v1/completions:
    post:
      tags:
      - completions
      summary: Continues raw prompts.
      operationId: complete
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/CompletionRequest'
        required: true
      responses:
        '200':
          description: The text. With `stream`, each event holds a part, and `[DONE]` ends them.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Envelope_TextChoice'
            text/event-stream:
              schema:
                $ref: '#/components/schemas/StreamEvent'
        default:
          description: An error.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ErrorResponse'
  /v1/models:
    get:
      tags:
      - models
      summary: Lists the served model.
      operationId: models
      responses:
        '200':
          description: A list of one.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ModelList'
        default:
          description: An error.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ErrorResponse'
  /v1/models/{id}:
    get:
      tags:
      - models
      summary: Describes the served model.
      operationId: model
      parameters:
      - name: id
        in: path
        description: The served name, or `default`.
        required: true
        schema:
          type: string
        example: default
      responses:
        '200':
          description: The model.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Model'
        default:
          description: An error.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ErrorResponse'
  /v1/rerank:
    post:
      tags:
      - rerank
      summary: Ranks documents by how much an answer to the query needs them. Also at `/rerank` and `/v2/rerank`.
      operationId: rerank
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/RerankRequest'
        required: true
      responses:
        '200':
          description: The documents, best first.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Ranking'
        default:
          description: An error.
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ErrorResponse'
components:
  schemas:
    AllowedTools:
      type: object
      required:
      - mode
      - tools
      properties:
        mode:
          $ref: '#/components/schemas/ToolMode'
        tools:
          type: array
          items:
            $ref: '#/components/schemas/NamedTool'
    Annotation:
      type: object
      required:
      - type
      - url_citation
      properties:
        type:
          type: string
        url_citation:
          $ref: '#/components/schemas/UrlCitation'
    Answer:
      allOf:
      - $ref: '#/components/schemas/Cited'
      - type: object
        required:
        - role
        properties:
          role:
            type: string
          content:
            type:
            - string
            - 'null'
            description: Null when there are only tool calls.
          refusal:
            type:
            - string
            - 'null'
          reasoning_content:
            type:
            - string
            - 'null'
          tool_calls:
            type: array
            items:
              $ref: '#/components/schemas/ToolCall'
    AnswerDelta:
      allOf:
      - $ref: '#/components/schemas/Cited'
      - type: object
        properties:
          role:
            type:
            - string
            - 'null'
          content:
            type:
            - string
            - 'null'
          reasoning_content:
            type:
            - string
            - 'null'
          tool_calls:
            type: array
            items:
              $ref: '#/components/schemas/ToolCall'
    AttentionReport:
      type: object
      description: Attention after any steering and the softmax. Each inner list has one value a paragraph.
      required:
      - question
      - target
      - paragraphs
      properties:
        question:
          type: array
          items:
            type: array
            items:
              type: number
              format: float
          description: 'For each layer: the K largest weights from a row of the question, summed over the heads.'
        target:
          type: array
          items:
            type: array
            items:
              type: number
              format: float
          description: The same from the prompt's final token.
        paragraphs:
          type: array
          items:
            type: array
            items:
              type: number
              format: float
          description: 'For each paragraph: the mean share that its last 64 rows give, in the last half of the layers.'
    ChatChoice:
      type: object
      required:
      - index
      - message
      properties:
        index:
          type: integer
          minimum: 0
        message:
          $ref: '#/components/schemas/Answer'
        logprobs:
          oneOf:
          - $ref: '#/components/schemas/ChatLogprobs'
          - type: 'null'
        finish_reason:
          oneOf:
          - $ref: '#/components/schemas/FinishReason'
          - type: 'null'
    ChatFields:
      type: object
      required:
      - messages
      properties:
        messages:
          type: array
          items:
            $ref: '#/components/schemas/Message'
          minItems: 1
        documents:
          type:
          - array
          - 'null'
          items:
            $ref: '#/components/schemas/Document'
          description: What to answer from. They go at the start of the first user turn.
        dsas:
          oneOf:
          - $ref: '#/components/schemas/DsasOptions'
          - type: 'null'
        logprobs:
          type:
          - boolean
          - 'null'
        top_logprobs:
          type:
          - integer
          - 'null'
          maximum: 20
          minimum: 0
        response_format:
          oneOf:
          - $ref: '#/components/schemas/ResponseFormat'
          - type: 'null'
        tools:
          type:
          - array
          - 'null'
          items:
            type: object
          description: OpenAI's function tools.
        tool_choice:
          oneOf:
          - $ref: '#/components/schemas/ToolChoice'
          - type: 'null'
        parallel_tool_calls:
          type:
          - boolean
          - 'null'
        reasoning_effort:
          oneOf:
          - $ref: '#/components/schemas/ReasoningEffort'
            description: '`none` turns a thinking model''s reasoning off, and any other effort turns it on.'
          - type: 'null'
        chat_template_kwargs:
          type:
          - object
          - 'null'
          description: Variables for the chat template, such as `enable_thinking`.
    ChatLogprobs:
      type: object
      required:
      - content
      properties:
        content:
          type: array
          items:
            $ref: '#/components/schemas/ChosenToken'
        refusal:
          type:
          - array
          - 'null'
          items:
            $ref: '#/components/schemas/ChosenToken'
    ChatRequest:
      allOf:
      - $ref: '#/components/schemas/ChatFields'
      - $ref: '#/components/schemas/CommonFields'
      - $ref: '#/components/schemas/ConstraintFields'
      description: A chat request. Unknown fields are ignored, and null means absent.
    ChosenToken:
      allOf:
      - $ref: '#/components/schemas/TokenLogprob'
      - type: object
        required:
        - top_logprobs
        properties:
          top_logprobs:
            type: array
            items:
              $ref: '#/components/schemas/TokenLogprob'
    Citation:
      type: object
      description: A sentence of the answer. Offsets are half-open, in Unicode code points.
      required:
      - start
      - end
      - text
      - sources
      properties:
        start:
          type: integer
          minimum: 0
        end:
          type: integer
          minimum: 0
        text:
          type: string
        sources:
          type: array
          items:
            $ref: '#/components/schemas/Source'
          description: The strongest first.
    Cited:
      type: object
      description: Only with `dsas.citations`. In a stream these come once, whole, before the finish reason.
      properties:
        citations:
          type:
          - array
          - 'null'
          items:
            $ref: '#/components/schemas/Citation'
        annotations:
          type: array
          items:
            $ref: '#/components/schemas/Annotation'
          description: For cited documents that have a `url`.
    CommonFields:
      type: object
      properties:
        model:
          type:
          - string
          - 'null'
          description: The served name, or `default`.
          example: default
        max_tokens:
          type:
          - integer
          - 'null'
          description: A ceiling. Absent, a chat may fill the context and a completion gets 16.
          minimum: 1
        max_completion_tokens:
          type:
          - integer
          - 'null'
          description: The same as `max_tokens`, and preferred to it.
          minimum: 1
        n:
          type:
          - integer
          - 'null'
          description: Choices to generate. They share the prompt's prefill.
          minimum: 1
        temperature:
          type:
          - number
          - 'null'
          format: float
          description: 0 is greedy. This, `top_p`, `top_k` and `min_p` default to the model's `generation_config.json`.
          maximum: 2
          minimum: 0
        top_p:
          type:
          - number
          - 'null'
          format: float
          maximum: 1
          minimum: 0
        top_k:
          type:
          - integer
          - 'null'
          format: int64
          description: The sampler's; 0 or -1 keeps every token. DSAS's K is `dsas.top_k`.
          minimum: -1
        min_p:
          type:
          - number
          - 'null'
          format: float
          maximum: 1
          minimum: 0
        presence_penalty:
          type:
          - number
          - 'null'
          format: float
          maximum: 2
          minimum: -2
        frequency_penalty:
          type:
          - number
          - 'null'
          format: float
          maximum: 2
          minimum: -2
        repetition_penalty:
          type:
          - number
          - 'null'
          format: float
          description: Counts the prompt too. 1 is none.
          maximum: 10
          minimum: 0.01
        logit_bias:
          type:
          - object
          - 'null'
          description: From token id to a bias of -100 to 100.
          additionalProperties:
            type: number
            format: float
          propertyNames:
            type: string
        seed:
          type:
          - integer
          - 'null'
          format: int64
        stop:
          oneOf:
          - $ref: '#/components/schemas/Stop'
          - type: 'null'
        ignore_eos:
          type:
          - boolean
          - 'null'
          description: Generate past end tokens, as benchmarks do.
        stream:
          type:
          - boolean
          - 'null'
        stream_options:
          oneOf:
          - $ref: '#/components/schemas/StreamOptions'
          - type: 'null'
        cache_salt:
          type:
          - string
          - 'null'
          description: Requests share cached prefixes only if their API key and this match.
    CompletionFields:
      type: object
      required:
      - prompt
      properties:
        prompt:
          $ref: '#/components/schemas/RawPrompts'
        logprobs:
          type:
          - integer
          - 'null'
          description: How many alternatives to report for each token.
          maximum: 20
          minimum: 0
        echo:
          type:
          - boolean
          - 'null'
          description: Starts the text with the prompt. Not with `logprobs`.
    CompletionRequest:
      allOf:
      - $ref: '#/components/schemas/CompletionFields'
      - $ref: '#/components/schemas/CommonFields'
      - $ref: '#/components/schemas/ConstraintFields'
      description: A completion request. Unknown fields are ignored, and null means absent.
    ConstraintFields:
      type: object
      description: Other servers' fields for constraining an answer. At most one may be set, and not beside `response_format`.
      properties:
        structured_outputs:
          oneOf:
          - $ref: '#/components/schemas/StructuredOutputs'
          - type: 'null'
        guided_json:
          oneOf:
          - $ref: '#/components/schemas/JsonSchema'
          - type: 'null'
        guided_regex:
          type:
          - string
          - 'null'
        guided_choice:
          type:
          - array
          - 'null'
          items:
            type: string
        json_schema:
          oneOf:
          - $ref: '#/components/schemas/JsonSchema'
            description: The same as `guided_json`.
          - type: 'null'
        regex:
          type:
          - string
          - 'null'
          description: The same as `guided_regex`.
    Content:
      oneOf:
      - type: string
      - type: array
        items:
          $ref: '#/components/schemas/TextPart'
        description: Joined with line breaks.
    Document:
      oneOf:
      - type: string
      - type: object
        required:
        - text
        properties:
          text:
            type: string
          title:
            type:
            - string
            - 'null'
          id:
            oneOf:
            - $ref: '#/components/schemas/DocumentId'
            - type: 'null'
          url:
            type:
            - string
            - 'null'
            description: Citations of the document also come as OpenAI's `annotations`.
      - type: object
        description: Cohere's shape.
        required:
        - data
        properties:
          data:
            $ref: '#/components/schemas/DocumentData'
          id:
            oneOf:
            - $ref: '#/components/schemas/DocumentId'
            - type: 'null'
    DocumentData:
      oneOf:
      - type: string
      - type: object
        description: '`title` is the title, and `text`, `snippet` or `content` the text. Other fields follow it as `name: value` lines.'
    DocumentId:
      oneOf:
      - type: string
      - type: integer
        format: int64
    DsasOptions:
      type: object
      properties:
        mode:
          oneOf:
          - $ref: '#/components/schemas/Mode'
            description: Default `focus` if the model's profile shows a gain or with an upstream server, else `paper`.
          - type: 'null'
        alpha:
          type:
          - number
          - 'null'
          format: double
          description: The strength of the position weight; 0 turns it off. Default 1.
          maximum: 16
          minimum: 0
        beta:
          type:
          - number
          - 'null'
          format: double
          description: The lowest gate; 1 equals mode `off`. Default 0.7 in `paper`. In `focus` it is 0, which leaves out what is set aside.
          maximum: 1
          minimum: 0
        top_k:
          type:
          - integer
          - 'null'
          description: The tokens that score a paragraph. Default 10.
          minimum: 1
        layer_fraction:
          type:
          - number
          - 'null'
          format: double
          description: The share of the layers, counted from the last, that are steered. Default 0.5.
          maximum: 1
          minimum: 0
        cgw:
          type:
          - boolean
          - 'null'
          description: Contextual gate weighting. Default true.
        ras:
          type:
          - boolean
          - 'null'
          description: Reciprocal attention suppression. Default true.
        question:
          type:
          - string
          - 'null'
          description: The part of the last user message that is the question. Default all of it.
        max_paragraph_tokens:
          type:
          - integer
          - 'null'
          description: Longer documents are cut into several paragraphs. Default 512.
          minimum: 16
        explain:
          type:
          - boolean
          - 'null'
          description: Adds each steered layer's figures to the response.
        attention:
          type:
          - boolean
          - 'null'
          description: Adds where attention went to the response. It takes at most 64 paragraphs, and reuses no cache.
        citations:
          type:
          - boolean
          - 'null'
          description: Ties each sentence of the answer to the sentences of documents behind it.
      additionalProperties: false
    Envelope_ChatChoice:
      type: object
      description: A whole response, or one chunk of a stream.
      required:
      - id
      - object
      - created
      - model
      - choices
      properties:
        id:
          type: string
        object:
          type: string
        created:
          type: integer
          format: int64
          minimum: 0
        model:
          type: string
        choices:
          type: array
          items:
            type: object
            required:
            - index
            - message
            properties:
              index:
                type: integer
                minimum: 0
              message:
                $ref: '#/components/schemas/Answer'
              logprobs:
                oneOf:
                - $ref: '#/components/schemas/ChatLogprobs'
                - type: 'null'
              finish_reason:
                oneOf:
                - $ref: '#/components/schemas/FinishReason'
                - type: 'null'
        usage:
          oneOf:
          - $ref: '#/components/schemas/Usage'
          - type: 'null'
        dsas:
          oneOf:
          - $ref: '#/components/schemas/Report'
            description: Present when a chat had documents. In a stream, only the first chunk has it.
          - type: 'null'
    Envelope_ChunkChoice:
      type: object
      description: A whole response, or one chunk of a stream.
      required:
      - id
      - object
      - created
      - model
      - choices
      properties:
        id:
          type: string
        object:
          type: string
        created:
          type: integer
          format: int64
          minimum: 0
        model:
          type: string
        choices:
          type: array
          items:
            type: object
            required:
            - index
            - delta
            properties:
              index:
                type: integer
                minimum: 0
              delta:
                $ref: '#/components/schemas/AnswerDelta'
              logprobs:
                oneOf:
                - $ref: '#/components/schemas/ChatLogprobs'
                - type: 'null'
              finish_reason:
                oneOf:
                - $ref: '#/components/schemas/FinishReason'
                - type: 'null'
        usage:
          oneOf:
          - $ref: '#/components/schemas/Usage'
          - type: 'null'
        dsas:
          oneOf:
          - $ref: '#/components/schemas/Report'
            description: Present when a chat had documents. In a stream, only the first chunk has it.
          - type: 'null'
    Envelope_TextChoice:
      type: object
      description: A whole response, or one chunk of a stream.
      required:
      - id
      - object
      - created
      - model
      - choices
      properties:
        id:
          type: string
        object:
          type: string
        created:
          type: integer
          format: int64
          minimum: 0
        model:
          type: string
        choices:
          type: array
          items:
            type: object
            required:
            - index
            - text
            properties:
              index:
                type: integer
                minimum: 0
              text:
                type: string
              logprobs:
                oneOf:
                - $ref: '#/components/schemas/TextLogprobs'
                - type: 'null'
              finish_reason:
                oneOf:
                - $ref: '#/components/schemas/FinishReason'
                - type: 'null'
        usage:
          oneOf:
          - $ref: '#/components/schemas/Usage'
          - type: 'null'
        dsas:
          oneOf:
          - $ref: '#/components/schemas/Report'
            description: Present when a chat had documents. In a stream, only the first chunk has it.
          - type: 'null'
    ErrorDetail:
      type: object
      required:
      - message
      - type
      - code
      properties:
        message:
          type: string
        type:
          type: string
        param:
          type:
          - string
          - 'null'
          description: The field at fault, such as `documents[3]` or `dsas.beta`.
        code:
          type: string
    ErrorResponse:
      type: object
      required:
      - error
      properties:
        error:
          $ref: '#/components/schemas/ErrorDetail'
    FinishReason:
      type: string
      enum:
      - stop
      - length
      - tool_calls
    FunctionCall:
      type: object
      required:
      - name
      - arguments
      properties:
        name:
          type: string
        arguments:
          type: string
          description: JSON text.
    FunctionName:
      type: object
      required:
      - name
      properties:
        name:
          type: string
    JsonSchema:
      oneOf:
      - type: object
      - type: string
    LayerReport:
      type: object
      description: One steered layer. Each list has one value a paragraph.
      required:
      - layer
      - flows
      - gates
      - key
      properties:
        layer:
          type: integer
          minimum: 0
        flows:
          type: array
          items:
            type: number
            format: double
          description: In `focus`, the scores.
        gates:
          type: array
          items:
            type: number
            format: double
        key:
          type: array
          items:
            type: boolean
    Message:
      type: object
      required:
      - role
      properties:
        role:
          $ref: '#/components/schemas/Role'
        content:
          oneOf:
          - $ref: '#/components/schemas/Content'
          - type: 'null'
        reasoning_content:
          type:
          - string
          - 'null'
        tool_calls:
          type:
          - array
          - 'null'
          items:
            $ref: '#/components/schemas/PastCall'
        tool_call_id:
          type:
          - string
          - 'null'
    Mode:
      type: string
      enum:
      - off
      - paper
      - focus
    Model:
      type: object
      required:
      - id
      - object
      - created
      - owned_by
      - modes
      - default_mode
      properties:
        id:
          type: string
        object:
          type: string
        created:
          type: integer
          format: int64
          minimum: 0
        owned_by:
          type: string
        max_model_len:
          type:
          - integer
          - 'null'
          description: The context in tokens, prompt and answer together. Absent with an upstream server.
          minimum: 0
        modes:
          type: array
          items:
            $ref: '#/components/schemas/Mode'
          description: The modes that it can be asked in.
        default_mode:
          $ref: '#/components/schemas/Mode'
    ModelList:
      type: object
      required:
      - object
      - data
      properties:
        object:
          type: string
        data:
          type: array
          items:
            $ref: '#/components/schemas/Model'
    NamedTool:
      type: object
      required:
      - function
      properties:
        function:
          $ref: '#/components/schemas/FunctionName'
    ParagraphReport:
      type: object
      required:
      - document
      - start
      - end
      - score
      - gate
      - set_aside
      properties:
        document:
          type: integer
          description: The document's index in the request.
          minimum: 0
        id:
          type:
          - string
          - 'null'
        start:
          type: integer
          description: Half-open offsets into the document's text, in Unicode code points.
          minimum: 0
        end:
          type: integer
          minimum: 0
        score:
          type: number
          format: double
          description: 'From 0 to 1: how likely the answer needs it or, if the model has no profile, its share of the question''s attention.'
        gate:
          type: number
          format: double
          description: The mean over the steered layers.
        set_aside:
          type: boolean
          description: Whether `focus` found it irrelevant.
    PastCall:
      type: object
      required:
      - function
      properties:
        id:
          type:
          - string
          - 'null'
        function:
          $ref: '#/components/schemas/FunctionCall'
    PromptDetails:
      type: object
      required:
      - cached_tokens
      properties:
        cached_tokens:
          type: integer
          description: Tokens reused in any layer.
          minimum: 0
    Ranked:
      type: object
      required:
      - index
      - relevance_score
      properties:
        index:
          type: integer
          description: The document's index in the request.
          minimum: 0
        relevance_score:
          type: number
          format: double
          description: 'From 0 to 1: the score of its best paragraph.'
        document:
          oneOf:
          - $ref: '#/components/schemas/RankedText'
          - type: 'null'
    RankedText:
      type: object
      required:
      - text
      properties:
        text:
          type: string
    Ranking:
      type: object
      required:
      - id
      - model
      - results
      - usage
      properties:
        id:
          type: string
        model:
          type: string
        results:
          type: array
          items:
            $ref: '#/components/schemas/Ranked'
          description: The best first.
        usage:
          $ref: '#/components/schemas/Usage'
    RawPrompts:
      oneOf:
      - type: string
      - type: array
        items:
          type: integer
          format: int32
          minimum: 0
      - type: array
        items:
          type: string
      - type: array
        items:
          type: array
          items:
            type: integer
            format: int32
            minimum: 0
      description: Control tokens in a text are parsed. Token ids are used as they are.
    ReasoningEffort:
      type: string
      enum:
      - none
      - minimal
      - low
      - medium
      - high
      - xhigh
      - max
    Rendered:
      type: object
      description: What the model would see.
      required:
      - prompt
      - token_ids
      - spans
      properties:
        prompt:
          type: string
        token_ids:
          type: array
          items:
            type: integer
            format: int32
            minimum: 0
        spans:
          $ref: '#/components/schemas/RenderedSpans'
    RenderedSpans:
      type: object
      description: Half-open token positions.
      required:
      - paragraphs
      properties:
        paragraphs:
          type: array
          items:
            type: array
            items:
              type: integer
              minimum: 0
        question:
          type:
          - array
          - 'null'
          items:
            type: integer
            minimum: 0
          description: Null without paragraphs, or without a question after them.
    Report:
      type: object
      description: What steering did, and what it found.
      required:
      - mode
      - applied
      - alpha
      - beta
      - top_k
      - paragraphs
      properties:
        mode:
          $ref: '#/components/schemas/Mode'
        applied:
          type: boolean
        reason:
          type:
          - string
          - 'null'
          description: |-
            Why not: `mode_off`, `no_paragraphs`, `no_question`, `single_paragraph`, `no_steered_layers` or `stages_off`;
            in `focus` also `two_paragraphs`, `beta_one`, `broad_request`, `no_clear_evidence` or `spread_evidence`.
        alpha:
          type: number
          format: double
        beta:
          type: number
          format: double
        top_k:
          type: integer
          minimum: 0
        scorer:
          type: string
          description: The name of the model that gave the scores.
        paragraphs:
          type: array
          items:
            $ref: '#/components/schemas/ParagraphReport'
          description: In request order.
        layers:
          type:
          - array
          - 'null'
          items:
            $ref: '#/components/schemas/LayerReport'
          description: Only with `explain`.
        attention:
          oneOf:
          - $ref: '#/components/schemas/AttentionReport'
            description: Only with `attention`, and not when `focus` has left paragraphs out.
          - type: 'null'
    RerankDocument:
      oneOf:
      - $ref: '#/components/schemas/Document'
      - type: object
      description: A chat's document, or a record with any fields.
    RerankRequest:
      type: object
      description: Unknown fields are ignored, and null means absent.
      required:
      - query
      - documents
      properties:
        model:
          type:
          - string
          - 'null'
          description: The served name, or `default`.
          example: default
        query:
          type: string
          minLength: 1
        documents:
          type: array
          items:
            $ref: '#/components/schemas/RerankDocument'
        rank_fields:
          type:
          - array
          - 'null'
          items:
            type: string
          description: The fields of each record to rank it by, in order. Default its `title` and `text` or, without a `text`, all.
        top_n:
          type:
          - integer
          - 'null'
          description: How many results to return. Default all.
          minimum: 1
        return_documents:
          type:
          - boolean
          - 'null'
          description: Adds each document's text to its result. Default false.
        cache_salt:
          type:
          - string
          - 'null'
          description: Requests share cached prefixes only if their API key and this match.
    ResponseFormat:
      type: object
      required:
      - type
      properties:
        type:
          $ref: '#/components/schemas/ResponseFormatType'
        json_schema:
          type:
          - object
          - 'null'
          description: OpenAI's `{"name", "schema"}`.
        schema:
          type:
          - object
          - 'null'
          description: The schema itself, as llama.cpp takes it.
    ResponseFormatType:
      type: string
      enum:
      - text
      - json_object
      - json_schema
    Role:
      type: string
      enum:
      - system
      - developer
      - user
      - assistant
      - tool
    Source:
      type: object
      description: A sentence of a document's text.
      required:
      - type
      - document
      - start
      - end
      properties:
        type:
          type: string
        document:
          type: integer
          description: The document's index in the request.
          minimum: 0
        id:
          type:
          - string
          - 'null'
        start:
          type: integer
          minimum: 0
        end:
          type: integer
          minimum: 0
    Status:
      type: object
      required:
      - status
      properties:
        status:
          type: string
    Stop:
      oneOf:
      - type: string
      - type: array
        items:
          type: string
    StreamEvent:
      type: object
      description: A server-sent event.
      properties:
        data:
          type:
          - string
          - 'null'
          description: A chunk's JSON, an error's, or `[DONE]`.
    StreamOptions:
      type: object
      properties:
        include_usage:
          type:
          - boolean
          - 'null'
          description: Adds a last chunk with no choices and the usage.
    StructuredOutputs:
      type: object
      description: As in vLLM.
      properties:
        json:
          oneOf:
          - $ref: '#/components/schemas/JsonSchema'
          - type: 'null'
        json_object:
          type:
          - boolean
          - 'null'
        regex:
          type:
          - string
          - 'null'
        choice:
          type:
          - array
          - 'null'
          items:
            type: string
        disable_any_whitespace:
          type:
          - boolean
          - 'null'
          description: 'No effect: spacing is always fixed.'
        disable_additional_properties:
          type:
          - boolean
          - 'null'
          description: 'No effect: objects that list their keys are always closed.'
      additionalProperties: false
    TextChoice:
      type: object
      required:
      - index
      - text
      properties:
        index:
          type: integer
          minimum: 0
        text:
          type: string
        logprobs:
          oneOf:
          - $ref: '#/components/schemas/TextLogprobs'
          - type: 'null'
        finish_reason:
          oneOf:
          - $ref: '#/components/schemas/FinishReason'
          - type: 'null'
    TextLogprobs:
      type: object
      required:
      - tokens
      - token_logprobs
      - top_logprobs
      - text_offset
      properties:
        tokens:
          type: array
          items:
            type: string
        token_logprobs:
          type: array
          items:
            type: number
            format: float
        top_logprobs:
          type: array
          items:
            type: object
        text_offset:
          type: array
          items:
            type: integer
            minimum: 0
    TextPart:
      type: object
      required:
      - text
      properties:
        text:
          type: string
    TokenLogprob:
      type: object
      required:
      - token
      - logprob
      - bytes
      properties:
        token:
          type: string
        logprob:
          type: number
          format: float
          description: The model's own, before temperature, penalties or a grammar.
        bytes:
          type: array
          items:
            type: integer
            format: int32
            minimum: 0
    ToolCall:
      type: object
      required:
      - id
      - type
      - function
      properties:
        index:
          type:
          - integer
          - 'null'
          description: Only in a stream, where each call comes whole.
          minimum: 0
        id:
          type: string
        type:
          type: string
        function:
          $ref: '#/components/schemas/FunctionCall'
    ToolChoice:
      oneOf:
      - $ref: '#/components/schemas/ToolMode'
      - $ref: '#/components/schemas/NamedTool'
      - type: object
        required:
        - allowed_tools
        properties:
          allowed_tools:
            $ref: '#/components/schemas/AllowedTools'
    ToolMode:
      type: string
      enum:
      - none
      - auto
      - required
    UrlCitation:
      type: object
      required:
      - start_index
      - end_index
      - url
      - title
      properties:
        start_index:
          type: integer
          minimum: 0
        end_index:
          type: integer
          minimum: 0
        url:
          type: string
        title:
          type: string
    Usage:
      type: object
      required:
      - prompt_tokens
      - completion_tokens
      - total_tokens
      - prompt_tokens_details
      properties:
        prompt_tokens:
          type: integer
          minimum: 0
        completion_tokens:
          type: integer
          minimum: 0
        total_tokens:
          type: integer
          minimum: 0
        prompt_tokens_details:
          $ref: '#/components/schemas/PromptDetails'
  securitySchemes:
    key:
      type: http
      scheme: bearer
security:
- key: []
- {}
